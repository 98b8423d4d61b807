#pragma once

#include <sys/timerfd.h>

#include "base/clock.h"
#include "base/poller.h"

namespace ranklink {

// Makes a poller readable from a given time on. It takes no descriptor until it is first set.
class Alarm {
 public:
  explicit Alarm(const Poller& poller) : poller_(poller) {}

  // Cheap, and some milliseconds late.
  bool has_rung() const {
    return time_ != Time::max() && Time(std::chrono::nanoseconds(coarse_nanoseconds())) >= time_;
  }
  bool is_due() const { return Clock::now() >= time_; }

  // Time::max() turns it off.
  void set(Time time) {
    if (time == time_) return;
    if (!timer_) {
      timer_ = Fd::opened(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "cannot make a timer");
      poller_.watch(timer_.get(), 0, EPOLLIN);
    }
    time_ = time;
    const int64_t nanoseconds = time == Time::max() ? 0 : time.time_since_epoch() / 1ns;
    const itimerspec when{.it_value = {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000}};
    timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &when, nullptr);
  }

 private:
  const Poller& poller_;
  Fd timer_;
  Time time_ = Time::max();
};

}  // namespace ranklink
