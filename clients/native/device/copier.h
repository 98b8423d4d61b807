// A rank's queue of device copies. A Python thread takes them, and reports their ends.
//
// That thread needs the GIL, and a thread that has the GIL may be waiting for a channel's lock. So
// nothing may wait for a copy while it holds such a lock.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "base/clock.h"
#include "device/pinned_pool.h"

namespace ranklink {

class Copier {
 public:
  PinnedPool& pool() { return *pool_; }

  DeviceCopyPtr upload(Buffer into, Chunk from);
  DeviceCopyPtr download(Chunk into, Buffer from, SideStream stream = SideStream::kOut);
  DeviceCopyPtr copy_within(Buffer into, Buffer from);

  // For the copying thread. Returns every queued copy, or none at the deadline or on wake().
  std::vector<DeviceCopyPtr> take(Time deadline);
  void wake();
  void finish(std::span<const DeviceCopyPtr> copies, const std::optional<Failure>& why);
  // Fails the queued copies, and all later ones.
  void stop(const Failure& why);

  // Waking the copying thread takes longer than a small copy. So while this lives, that thread
  // sleeps on, and a waiting caller makes the copies that it can.
  class Assistance {
   public:
    explicit Assistance(Copier& copier);
    Assistance(const Assistance&) = delete;
    ~Assistance();

    bool has_copies() const { return copier_.has_queued_.load(std::memory_order_relaxed); }
    // The next copy, if it suits and no other is under way. The caller must finish() it.
    DeviceCopyPtr take(const std::function<bool(const DeviceCopy&)>& suits);

   private:
    Copier& copier_;
  };

  // Whether a copy that touches this tensor is unfinished, at any of the process's ranks.
  static bool is_in_use(uint32_t tensor);

 private:
  DeviceCopyPtr submit(Buffer into, Buffer from, Chunk host, SideStream stream);

  const std::shared_ptr<PinnedPool> pool_ = std::make_shared<PinnedPool>();
  std::atomic<bool> has_queued_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<DeviceCopyPtr> queued_;
  size_t running_ = 0;
  size_t assistants_ = 0;
  bool is_woken_ = false;
  std::optional<Failure> stopped_;
};

}  // namespace ranklink
