#pragma once

#include <map>

#include "device/work.h"

namespace ranklink {

// Lends parts of one block of pinned memory. Any thread may take or drop a chunk.
class PinnedPool : public std::enable_shared_from_this<PinnedPool> {
 public:
  // The memory must last until no chunk is used any more.
  void add(Buffer memory);
  std::optional<Chunk> try_take(uint64_t size);
  // Waiting for pinned memory could deadlock two ranks, so this may return pageable memory.
  Chunk take(uint64_t size);

 private:
  void give_back(std::byte* start, uint64_t size);

  std::mutex mutex_;
  std::map<std::byte*, uint64_t> free_;  // Each free range's size, by its start.
};

}  // namespace ranklink
