// A context keeps one kind of traffic apart from the rest of a channel's. A group's messages have
// an even one, and its collectives the next. A channel's own messages, and the job's, have 0.
#pragma once

#include <cstdint>

#include "base/failure.h"

namespace ranklink {

constexpr uint64_t kEveryContext = UINT64_MAX;

constexpr uint64_t messages_of(uint64_t context) { return context & ~uint64_t{1}; }
constexpr uint64_t collectives_of(uint64_t context) { return context | 1; }
constexpr bool is_collective(uint64_t context) { return context & 1; }
constexpr bool is_subgroup(uint64_t context) { return context > 1; }

inline Failure group_is_closed() { return {Code::kStale, "the group is closed"}; }

}  // namespace ranklink
