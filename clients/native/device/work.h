// Work on a device, whose end Python reports.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "base/buffer.h"
#include "base/failure.h"

namespace ranklink {

// Host memory that lasts as long as any copy of this value.
struct Chunk {
  Buffer buffer = {};
  std::shared_ptr<void> owner;
  bool is_pinned = false;

  static Chunk pageable(uint64_t size) {
    std::shared_ptr<std::byte[]> bytes(new std::byte[size]);
    return {host_buffer(bytes.get(), size), bytes};
  }
};

class DeviceWaiter {
 public:
  virtual ~DeviceWaiter() = default;
  // Some work that this waits for has ended. The caller holds no lock.
  virtual void resume() = 0;
};

// By itself, this is the work that was queued on a caller's stream when it made its call.
class DeviceWork {
 public:
  bool done() const { return is_done_.load(std::memory_order_acquire); }
  // Read it only once done().
  const std::optional<Failure>& failure() const { return failure_; }

  // Returns done(). If that is false, the waiter is resumed later, in place of any earlier one.
  bool watch(std::weak_ptr<DeviceWaiter> waiter) {
    std::lock_guard lock(mutex_);
    waiter_ = std::move(waiter);
    return done();
  }

  // Returns the waiter to resume, if there is one.
  std::shared_ptr<DeviceWaiter> finish(const std::optional<Failure>& why) {
    std::lock_guard lock(mutex_);
    failure_ = why;
    is_done_.store(true, std::memory_order_release);
    return waiter_.lock();
  }

 private:
  std::mutex mutex_;
  std::weak_ptr<DeviceWaiter> waiter_;
  std::optional<Failure> failure_;
  std::atomic<bool> is_done_ = false;
};
using DeviceWorkPtr = std::shared_ptr<DeviceWork>;

// A device has a side stream for each direction. The copies on one of them run in order.
enum class SideStream : uint8_t { kOut, kIn };

// A copy to, from or within a device. It owns the host memory that it touches.
struct DeviceCopy : DeviceWork {
  DeviceCopy(Buffer into, Buffer from, Chunk host, SideStream stream)
      : into(into), from(from), host(std::move(host)), stream(stream) {}

  const Buffer& on_device() const { return into.is_on_device() ? into : from; }

  const Buffer into;
  const Buffer from;
  const Chunk host;
  const SideStream stream;
};
using DeviceCopyPtr = std::shared_ptr<DeviceCopy>;

}  // namespace ranklink
