// Copying many bytes quickly. One core cannot copy as fast as memory allows, so a second helps.
#pragma once

#include <atomic>
#include <functional>

#include "transport/transport.h"

namespace ranklink {

// Like memcpy, but the target is not read first, and does not stay in the cache.
void copy_past_cache(std::byte* into, const std::byte* from, size_t size);

// Calls `part` for each number below `count`, in no set order, and returns when all have ended.
// The second thread takes parts only once it is awake, so the caller never waits for it to wake.
void on_two_cores(uint16_t count, const std::function<void(unsigned)>& part);

// Calls `copy` on the extents, in parts and on two cores if they are large. Returns whether every
// call returned true.
template <class Copy>
bool copy_in_parts(std::span<const Extent> extents, Copy copy) {
  // A collective's messages stay below this, as its ranks keep both cores busy anyway.
  constexpr uint64_t kTwoCoreBytes = 768 << 10;
  constexpr uint64_t kPartBytes = 256 << 10;
  uint64_t total = 0;
  for (const Extent& extent : extents) total += extent.local.size;
  if (total < kTwoCoreBytes) return copy(extents);

  const uint64_t parts = total / kPartBytes;
  std::atomic<bool> is_copied = true;
  const auto copy_part = [&](unsigned number) {
    const auto edge = [&](uint64_t size, unsigned part) { return size * part / parts; };
    const size_t first = edge(extents.size(), number), end = edge(extents.size(), number + 1);
    const uint64_t start = edge(total, number);
    const Extent piece{extents[0].local.slice(start, edge(total, number + 1) - start),
                       extents[0].offset + start};
    const auto part =
        extents.size() == 1 ? std::span(&piece, 1) : extents.subspan(first, end - first);
    if (!copy(part)) is_copied = false;
  };
  on_two_cores(parts, std::cref(copy_part));
  return is_copied;
}

}  // namespace ranklink
