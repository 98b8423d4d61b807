// Chooses how a large message comes from a peer on this node that is polling: pulled in one copy by
// a system call, or as frames, in two copies on two cores. Which is quicker depends on the machine,
// the pages and what both ends are doing, so it times both for each kind of message.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "base/clock.h"

namespace ranklink {

class PullChoice {
 public:
  // Messages of one kind take about as long for each byte.
  struct Kind {
    int size_class;
    bool is_collective;
    bool is_reduced;
    bool is_exchange;  // This end is sending to the peer too.
    auto operator<=>(const Kind&) const = default;
  };

  // Returns whether to pull. Only the latest message is timed.
  bool begin(const Kind& kind, uint64_t offer, Time now) {
    Costs& costs = costs_[kind];
    const bool is_pull_quicker = costs.each[true] <= costs.each[false];
    const uint64_t number = costs.messages++;
    const bool pulls = number < kFirstTrials
                           ? number / kTrialLength % 2 == 0
                           : is_pull_quicker != (number % kRetryEvery < kTrialLength);
    timed_ = {&costs.each[pulls], offer, now};
    return pulls;
  }

  void end(uint64_t offer, uint64_t bytes, Time now) {
    if (!timed_ || timed_->offer != offer) return;
    double& cost = *timed_->cost;
    const double sample = Seconds(now - timed_->since).count() / bytes;
    // A delay says more about the scheduler than about the copy, so it counts for little.
    cost = cost == 0 ? sample : std::min(sample, cost * kMaxRise);
    timed_.reset();
  }

 private:
  // The first message of a trial finds the caches as the other way has left them.
  static constexpr uint64_t kTrialLength = 2;
  static constexpr uint64_t kFirstTrials = 2 * kTrialLength;
  static constexpr uint64_t kRetryEvery = 64;
  static constexpr double kMaxRise = 1.05;

  struct Costs {
    std::array<double, 2> each = {};  // Seconds for a byte, as frames and pulled. 0 if unknown.
    uint64_t messages = 0;
  };
  struct Timed {
    double* cost;
    uint64_t offer;
    Time since;
  };

  std::map<Kind, Costs> costs_;
  std::optional<Timed> timed_;
};

}  // namespace ranklink
