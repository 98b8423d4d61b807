// A ring of the requests that have ended, with exact times. It lies in the rank's page, and is
// written only while the daemon reads it. docs/wire.md gives the layout.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/clock.h"

namespace ranklink {

inline uint64_t nanoseconds_of(Time time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

class Timeline {
 public:
  struct Span {
    uint64_t start;
    uint64_t end;
    uint64_t context;
    uint64_t tag;
    uint64_t bytes;
    int32_t peer;
    uint8_t kind;
    bool has_failed;
    bool is_step;  // A message within a collective.
  };

  // Changes each time that the daemon reads the ring.
  uint64_t readings() const { return readings_.load(std::memory_order_relaxed); }

  // Any thread may call it.
  void add(const Span& span) {
    const uint64_t number = count_.fetch_add(1, std::memory_order_acq_rel) + 1;
    Entry& entry = entries_[number % kLength];
    entry.span = span;
    entry.number.store(number, std::memory_order_release);
  }

 private:
  static constexpr uint64_t kLength = 4096;

  struct Entry {
    std::atomic<uint64_t> number;
    Span span;
  };
  static_assert(sizeof(Entry) == 56);

  std::atomic<uint64_t> readings_;
  std::atomic<uint64_t> count_;
  alignas(64) Entry entries_[kLength];
};

}  // namespace ranklink
