#pragma once

#include <atomic>

#include "base/clock.h"

namespace ranklink {

// When bytes last moved to or from each peer. The daemon reads it in the rank's page, to tell a
// long transfer from a wait that is stuck. Peers may share a slot, which can only delay a
// diagnosis.
class TransferTimes {
 public:
  void record(int peer) {
    slots_[peer % kSlots].store(coarse_nanoseconds(), std::memory_order_relaxed);
  }

 private:
  static constexpr unsigned kSlots = 128;

  std::atomic<uint64_t> slots_[kSlots];
};

}  // namespace ranklink
