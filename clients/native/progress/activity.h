#pragma once

#include "base/clock.h"

namespace ranklink {

// After a caller has polled an activity, the progress thread leaves it alone for this long. So a
// loop of blocking calls never competes with that thread.
constexpr Duration kCallerGrace = 1ms;

// When the progress thread should poll an activity again. The most urgent is last.
enum class NextPoll { kNever, kOccasionally, kSoon, kAfterYield, kAtOnce };

// Something that advances only when a thread polls it: a channel, or a group's collectives.
class Activity {
 public:
  virtual ~Activity() = default;

  // A poll by a caller that waits on this activity. Returns whether it advanced.
  virtual bool drive(Time now) = 0;
  // A poll by a caller that waits on another activity.
  virtual bool assist(Time now) = 0;
  // Whether all that it waits for are known to run on other cores, so that a yield would not help.
  virtual bool awaits_other_cores() const { return false; }
  // A caller stops polling, and the progress thread must take over without delay.
  virtual void hand_over() = 0;
  // A poll by the progress thread.
  virtual NextPoll poll_in_background(Time now) = 0;
  // Whether callers leave all the polling to the progress thread.
  virtual bool is_threaded() const { return false; }
};

}  // namespace ranklink
