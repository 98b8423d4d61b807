#include "transport/ascend/blocks.h"

#include <condition_variable>
#include <mutex>

#include "base/process.h"
#include "transport/ascend/imports.h"

namespace ranklink::ascend {
namespace {

constexpr const char* kAllocatorLibrary = "libtorch_npu.so";

struct BlockTable {
  std::mutex mutex;
  std::condition_variable released;
  std::map<const std::byte*, BlockPtr> by_start;
  uint64_t last_number = kStagingBlock;
  std::atomic<int> latest_device = kNoDevice;
};

BlockTable& table() { return per_process<BlockTable>(); }

// Every holder lets go within its own deadlines, and needs neither the allocator nor the GIL.
uint32_t free_once_released(void* address) {
  std::unique_lock lock(table().mutex);
  if (auto entry = table().by_start.extract(static_cast<std::byte*>(address))) {
    Block& block = *entry.mapped();
    block.is_freed = true;
    for (EventFd* holder : block.holders) holder->signal();
    table().released.wait(lock, [&] { return block.holders.empty(); });
  }
  lock.unlock();
  return Cann::get().free_on_device.unchecked(address);
}

}  // namespace

void declare_block(Buffer buffer, int device, std::string obstacle) {
  static const bool sees_frees = redirect_import(kAllocatorLibrary, Cann::get().free_on_device.name,
                                                 reinterpret_cast<void*>(&free_once_released));
  if (!sees_frees) obstacle = std::string("no ") + kAllocatorLibrary + " frees it by aclrtFree";
  std::lock_guard lock(table().mutex);
  table().latest_device = device;
  // Only a block with an obstacle can have changed its size unseen.
  BlockPtr& block = table().by_start[buffer.data];
  if (block && block->obstacle.empty()) return;
  block.reset(new Block{++table().last_number, buffer, device, std::move(obstacle)});
}

BlockPtr find_block(const std::byte* address) {
  std::lock_guard lock(table().mutex);
  const auto after = table().by_start.upper_bound(address);
  if (after == table().by_start.begin()) return nullptr;
  const auto& [start, block] = *std::prev(after);
  return address < start + block->buffer.size ? block : nullptr;
}

int latest_device() { return table().latest_device; }

BlockPtr make_staging_block() {
  void* data;
  Cann::get().allocate_pinned(&data, kStagingBytes);
  return {new Block{kStagingBlock, host_buffer(data, kStagingBytes), kNoDevice}, [](Block* block) {
            Cann::get().free_pinned.unchecked(block->buffer.data);
            delete block;
          }};
}

Hold::Hold(BlockPtr block, EventFd& wakeup) : block_(std::move(block)), wakeup_(wakeup) {
  std::lock_guard lock(table().mutex);
  block_->holders.insert(&wakeup_);
}

Hold::~Hold() {
  std::lock_guard lock(table().mutex);
  block_->holders.erase(block_->holders.find(&wakeup_));
  table().released.notify_all();
}

Cann::Handle Hold::register_with(const Cann::Register& function, Cann::Handle owner) const {
  // The block may have gone before it was held.
  if (block_->is_freed) return nullptr;
  const Buffer& buffer = block_->buffer;
  const MemoryDesc memory{
      buffer.location == Location::kHost ? MemoryDesc::kHost : MemoryDesc::kDevice,
      buffer.address(), buffer.size};
  Cann::Handle handle;
  function(owner, std::to_string(block_->number).c_str(), &memory, &handle);
  return handle;
}

}  // namespace ranklink::ascend
