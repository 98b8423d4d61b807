// One HIXL client. What it can reach at both ends is fixed when it connects.
#pragma once

#include "transport/ascend/paths.h"

namespace ranklink::ascend {

// Its calls throw if the path has failed, and it is then of no more use.
class Connection {
 public:
  // Leaves out the blocks that cannot be registered.
  Connection(Paths& paths, uint32_t path, uint32_t peer_physical_id, const EndpointDesc& local,
             const Blocks& blocks, EventFd& wakeup);

  bool has_local(uint64_t block) const { return local_.contains(block); }
  bool has_remote(uint64_t block) const { return remote_.contains(block); }
  uint64_t remote_staging() const { return remote_.at(kStagingBlock); }
  bool holds_freed_block() const;

  // Call it again until it returns true. The next batch may then start.
  bool advance(Direction direction, std::span<const OpDesc> batch);

 private:
  struct Destroy {
    void operator()(void* client) const { Cann::get().destroy_client.unchecked(client); }
  };

  std::map<uint64_t, Hold> local_;
  std::map<uint64_t, uint64_t> remote_;  // Each block's address.
  // It is destroyed first, which stops its transfer and ends its registrations.
  std::unique_ptr<void, Destroy> client_;
  Cann::Handle transfer_ = nullptr;
};

}  // namespace ranklink::ascend
