// A stand-in for CANN: libascendcl.so and libcann_hixl.so, over simulated device memory.
//
// It returns CANN's errors where CANN is known to, and aborts where CANN's rules are broken but
// CANN may not notice. It shares no declaration with the driver, so a layout error cannot cancel.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace stand_in {

using Status = uint32_t;
constexpr Status kOk = 0, kBadParameter = 103900, kTimeout = 103901, kExhausted = 203900,
                 kFailed = 503900, kAclParameter = 107000, kAclDevice = 107001, kNoContext = 107002;

inline void insist(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "CANN stand-in: %s\n", otherwise);
  std::abort();
}

// These are in libascendcl.so.

// Begins every call. Returns the status that a test has told the call to fail with, or kOk.
Status enter(const char* call);
// Of the calling thread's device, or -1 if it has no context.
int current_physical_id();
// Counts a registration of pinned memory. False if no allocation holds the range.
bool count_pinned(uint64_t address, uint64_t size, int change);
void count(const char* counter, int64_t change);

}  // namespace stand_in

#define STAND_IN_ENTER() \
  if (const stand_in::Status injected = stand_in::enter(__func__)) return injected
