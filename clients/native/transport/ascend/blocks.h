// The memory that may be registered with a NIC: whole blocks of the framework's caching allocator.
//
// A new registration costs a new connection, so it is kept while tensors come and go in its block.
// It must end before the block is freed, which the allocator may do in any call that runs short of
// memory. So the allocator's calls of aclrtFree are redirected here, and wait for that.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>

#include "base/buffer.h"
#include "base/mailbox.h"
#include "transport/ascend/cann.h"

namespace ranklink::ascend {

constexpr int kNoDevice = -1;
// Host memory cannot be registered as it is, so it passes through a pinned block with this number.
constexpr uint64_t kStagingBlock = 0;
constexpr uint64_t kStagingBytes = 4 << 20;

struct Block {
  const uint64_t number;  // Never used again, as an address may be.
  const Buffer buffer;
  const int device;
  const std::string obstacle;  // Why it must not be registered, if so.
  std::atomic<bool> is_freed = false;
  std::multiset<EventFd*> holders;  // The table's lock covers this.

  bool contains(Buffer part) const {
    return part.location == buffer.location &&
           fits(part.address() - buffer.address(), part.size, buffer.size);
  }
};
using BlockPtr = std::shared_ptr<Block>;
using Blocks = std::map<uint64_t, BlockPtr>;

// The caller must have a live tensor in the block.
void declare_block(Buffer buffer, int device, std::string obstacle);
// Null if no declared block holds the address.
BlockPtr find_block(const std::byte* address);
// The device of the block that was declared last.
int latest_device();
// The calling thread needs a context, and so does the one that drops the block.
BlockPtr make_staging_block();

// Keeps a block from being freed. Once that is wanted, `is_freed` is set and `wakeup` signalled.
class Hold {
 public:
  Hold(BlockPtr block, EventFd& wakeup);
  Hold(const Hold&) = delete;
  ~Hold();

  const Block& block() const { return *block_; }
  // Returns HIXL's handle of the registration, whose tag is the block's number.
  Cann::Handle register_with(const Cann::Register& function, Cann::Handle owner) const;

 private:
  const BlockPtr block_;
  EventFd& wakeup_;
};

}  // namespace ranklink::ascend
