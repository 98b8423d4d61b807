#include "device/pinned_pool.h"

#include <algorithm>

namespace ranklink {
namespace {

// Copy engines are fastest from such addresses, and no two chunks share a cache line.
constexpr uint64_t kChunkAlignment = 256;

}  // namespace

void PinnedPool::add(Buffer memory) { give_back(memory.host(), memory.size); }

// The lowest range that fits is the most likely to be in the cache.
std::optional<Chunk> PinnedPool::try_take(uint64_t size) {
  const uint64_t taken = (std::max<uint64_t>(size, 1) + kChunkAlignment - 1) & -kChunkAlignment;
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find_if(free_, [&](auto range) { return range.second >= taken; });
  if (found == free_.end()) return std::nullopt;
  const auto [start, length] = *found;
  free_.erase(found);
  if (length > taken) free_.emplace(start + taken, length - taken);
  lock.unlock();
  const auto release = [pool = shared_from_this(), taken](std::byte* at) {
    pool->give_back(at, taken);
  };
  return Chunk{host_buffer(start, size), {start, release}, /*is_pinned=*/true};
}

Chunk PinnedPool::take(uint64_t size) {
  std::optional<Chunk> pinned = try_take(size);
  return pinned ? std::move(*pinned) : Chunk::pageable(size);
}

void PinnedPool::give_back(std::byte* start, uint64_t size) {
  std::lock_guard lock(mutex_);
  if (const auto next = free_.extract(start + size)) size += next.mapped();
  if (const auto above = free_.lower_bound(start); above != free_.begin()) {
    auto& [below, length] = *std::prev(above);
    if (below + length == start) {
      length += size;
      return;
    }
  }
  free_.emplace(start, size);
}

}  // namespace ranklink
