#pragma once

#include "base/clock.h"

namespace ranklink {

// The progress thread leaves an activity to its callers for this long after one polled it, so that
// a loop of blocking calls never competes with it.
constexpr Duration kCallerGrace = 1ms;

// What the progress thread should do next, the most urgent last.
enum class NextPoll { kNever, kOccasionally, kSoon, kAfterYield, kAtOnce };

// Something that moves on only when a thread polls it: a channel, or a group's collectives.
class Activity {
 public:
  virtual ~Activity() = default;

  // A caller that waits on this polls it. Returns whether anything moved.
  virtual bool drive(Time now) = 0;
  // A caller that waits on something else polls it, while it is hot.
  virtual bool assist(Time now) = 0;
  // A caller stops polling, and the progress thread must take over without delay.
  virtual void hand_over() = 0;
  // The progress thread's turn.
  virtual NextPoll poll_in_background(Time now) = 0;
  // Whether callers leave all the polling to the progress thread.
  virtual bool is_threaded() const { return false; }
};

}  // namespace ranklink
