// A NIC cannot reduce, so it first writes a message that must be reduced to one of these. A channel
// keeps them between messages, so that each is registered only once.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <map>
#include <new>

#include "transport/long_lived.h"
#include "transport/transport.h"

namespace ranklink {

// Whole pages, since a fork-safe NIC library keeps every registered page from a child.
class ReduceBuffer {
 public:
  explicit ReduceBuffer(uint64_t size) : capacity_((size + page() - 1) / page() * page()) {
    if (!bytes_) throw std::bad_alloc();
    long_lived_ = LongLivedMemory::declare(host_buffer(bytes_.get(), capacity_));
  }

  uint64_t capacity() const { return capacity_; }
  const Extent& extent() const { return extent_; }
  void resize(uint64_t size) { extent_ = {host_buffer(bytes_.get(), size)}; }

 private:
  static uint64_t page() { return sysconf(_SC_PAGESIZE); }

  const uint64_t capacity_;
  const std::unique_ptr<void, void (*)(void*)> bytes_{std::aligned_alloc(page(), capacity_),
                                                      std::free};
  std::shared_ptr<void> long_lived_;
  Extent extent_ = {};
};

class ReduceBuffers {
 public:
  ~ReduceBuffers() { clear(); }

  std::unique_ptr<ReduceBuffer> take(uint64_t size) {
    auto found = spare_.lower_bound(size);
    // The new one replaces one that is too small.
    if (found == spare_.end() && !spare_.empty()) remove(spare_.begin());
    auto buffer = found == spare_.end()
                      ? std::make_unique<ReduceBuffer>(std::max<uint64_t>(size, 1))
                      : remove(found);
    buffer->resize(size);
    return buffer;
  }

  void give_back(std::unique_ptr<ReduceBuffer> buffer) {
    const uint64_t capacity = buffer->capacity();
    if (spare_in_process_ + capacity > kMaxSpareBytes) return;
    spare_in_process_ += capacity;
    spare_.emplace(capacity, std::move(buffer));
  }

  void clear() {
    while (!spare_.empty()) remove(spare_.begin());
  }

 private:
  using Spares = std::multimap<uint64_t, std::unique_ptr<ReduceBuffer>>;  // By capacity.
  static constexpr uint64_t kMaxSpareBytes = 32 << 20;

  std::unique_ptr<ReduceBuffer> remove(Spares::iterator at) {
    spare_in_process_ -= at->first;
    return std::move(spare_.extract(at).mapped());
  }

  static inline std::atomic<uint64_t> spare_in_process_ = 0;
  Spares spare_;
};

}  // namespace ranklink
