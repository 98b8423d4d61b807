#pragma once

#include <time.h>

#include <atomic>
#include <cstdint>

namespace ranklink {

// When bytes last moved to or from each peer. The daemon reads it in the rank's page, to tell a
// long transfer from a wait that is stuck. Peers may share a slot, which can only delay a verdict.
class TransferTimes {
 public:
  void record(int peer) {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    const uint64_t nanoseconds = now.tv_sec * uint64_t{1'000'000'000} + now.tv_nsec;
    slots_[peer % kSlots].store(nanoseconds, std::memory_order_relaxed);
  }

 private:
  static constexpr unsigned kSlots = 128;

  std::atomic<uint64_t> slots_[kSlots];
};

}  // namespace ranklink
