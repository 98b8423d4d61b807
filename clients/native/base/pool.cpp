#include "base/pool.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <utility>

namespace ranklink::pool {
namespace {

// Blocks come in powers of two, up to one that holds the largest eager message.
constexpr size_t kSmallest = 32;
constexpr size_t kShelves = 20;

#ifdef __SANITIZE_ADDRESS__
constexpr bool kReuses = false;  // It would hide a use after free.
#else
constexpr bool kReuses = true;
#endif

struct Block {
  Block* next;
};

struct Shelf {
  Block* first = nullptr;
  size_t count = 0;
};

size_t shelf_for(size_t size) { return std::bit_width(std::max(size, kSmallest) - 1); }
size_t room_on(size_t shelf) { return std::clamp<size_t>((1 << 20) >> shelf, 2, 32); }

void free_all(Block* block) {
  while (block) ::operator delete(std::exchange(block, block->next));
}

struct Store {
  std::array<Shelf, kShelves> shelves;
  ~Store() {
    for (Shelf& shelf : shelves) free_all(std::exchange(shelf, {}).first);
  }
};

thread_local Store store;
// Full shelves, on their way from a thread that mostly frees to one that mostly allocates.
std::array<std::atomic<Block*>, kShelves> depot;

}  // namespace

void* take(size_t size) {
  const size_t number = shelf_for(size);
  if (!kReuses || number >= kShelves) return ::operator new(size);
  Shelf& shelf = store.shelves[number];
  if (!shelf.first) {
    shelf.first = depot[number].exchange(nullptr);
    if (!shelf.first) return ::operator new(size_t{1} << number);
    shelf.count = room_on(number);
  }
  --shelf.count;
  return std::exchange(shelf.first, shelf.first->next);
}

void give(void* block, size_t size) {
  const size_t number = shelf_for(size);
  if (!kReuses || number >= kShelves) return ::operator delete(block);
  Shelf& shelf = store.shelves[number];
  if (shelf.count == room_on(number)) {
    free_all(depot[number].exchange(std::exchange(shelf, {}).first));
  }
  shelf = {new (block) Block{shelf.first}, shelf.count + 1};
}

}  // namespace ranklink::pool
