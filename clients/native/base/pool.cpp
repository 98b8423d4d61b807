#include "base/pool.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <utility>

namespace ranklink::pool {
namespace {

// Block sizes are powers of two, up to the size of the largest eager message.
constexpr size_t kMinBlockBytes = 32;
constexpr size_t kSizeClasses = 20;

#ifdef __SANITIZE_ADDRESS__
constexpr bool kReuses = false;  // Reuse would hide a use after free.
#else
constexpr bool kReuses = true;
#endif

struct Block {
  Block* next;
};

struct FreeList {
  Block* first = nullptr;
  size_t count = 0;
};

size_t size_class_of(size_t size) { return std::bit_width(std::max(size, kMinBlockBytes) - 1); }
size_t capacity_of(size_t list) { return std::clamp<size_t>((1 << 20) >> list, 2, 32); }

void free_all(Block* block) {
  while (block) ::operator delete(std::exchange(block, block->next));
}

struct ThreadCache {
  std::array<FreeList, kSizeClasses> lists;
  ~ThreadCache() {
    for (FreeList& list : lists) free_all(std::exchange(list, {}).first);
  }
};

thread_local ThreadCache thread_cache;
// Full lists, on their way from a thread that mostly frees to one that mostly allocates.
std::array<std::atomic<Block*>, kSizeClasses> shared_lists;

}  // namespace

void* take(size_t size) {
  const size_t number = size_class_of(size);
  if (!kReuses || number >= kSizeClasses) return ::operator new(size);
  FreeList& list = thread_cache.lists[number];
  if (!list.first) {
    list.first = shared_lists[number].exchange(nullptr);
    if (!list.first) return ::operator new(size_t{1} << number);
    list.count = capacity_of(number);
  }
  --list.count;
  return std::exchange(list.first, list.first->next);
}

void give(void* block, size_t size) {
  const size_t number = size_class_of(size);
  if (!kReuses || number >= kSizeClasses) return ::operator delete(block);
  FreeList& list = thread_cache.lists[number];
  if (list.count == capacity_of(number)) {
    free_all(shared_lists[number].exchange(std::exchange(list, {}).first));
  }
  list = {new (block) Block{list.first}, list.count + 1};
}

}  // namespace ranklink::pool
