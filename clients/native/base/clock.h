#pragma once

#include <chrono>

namespace ranklink {

// The same clock as Python's time.monotonic().
using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;
using namespace std::chrono_literals;

}  // namespace ranklink
