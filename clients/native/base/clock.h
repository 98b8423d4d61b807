#pragma once

#include <time.h>

#include <chrono>
#include <cstdint>

namespace ranklink {

// The same clock as Python's time.monotonic().
using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;
using Seconds = std::chrono::duration<double>;
using namespace std::chrono_literals;

inline double seconds_of(Time time) { return Seconds(time.time_since_epoch()).count(); }

// The same clock, cheaper to read, and some milliseconds behind.
inline uint64_t coarse_nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * uint64_t{1'000'000'000} + now.tv_nsec;
}

}  // namespace ranklink
