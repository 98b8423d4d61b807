#include "base/pool.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace ranklink::pool {
namespace {

// Blocks come in powers of two, up to one that holds the largest eager message.
constexpr size_t kSmallest = 32;
constexpr size_t kShelves = 20;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kShelfBytes = 0;  // Reuse would hide a use after free.
#else
constexpr size_t kShelfBytes = 512 << 10;
#endif

struct Block {
  Block* next;
};

struct Shelf {
  Block* first = nullptr;
  size_t bytes = 0;
};

struct Store {
  std::array<Shelf, kShelves> shelves;

  // Other destructors may yet give blocks back, so the shelves are left looking full.
  ~Store() {
    for (Shelf& shelf : shelves) {
      while (shelf.first) ::operator delete(std::exchange(shelf.first, shelf.first->next));
      static_cast<volatile size_t&>(shelf.bytes) = kShelfBytes;
    }
  }
};

thread_local Store store;

size_t shelf_for(size_t size) { return std::bit_width(std::max(size, kSmallest) - 1); }

}  // namespace

void* take(size_t size) {
  const size_t number = shelf_for(size);
  if (number >= kShelves) return ::operator new(size);
  Shelf& shelf = store.shelves[number];
  if (!shelf.first) return ::operator new(size_t{1} << number);
  shelf.bytes -= size_t{1} << number;
  return std::exchange(shelf.first, shelf.first->next);
}

void give(void* block, size_t size) {
  const size_t number = shelf_for(size);
  if (number >= kShelves || store.shelves[number].bytes >= kShelfBytes) {
    return ::operator delete(block);
  }
  Shelf& shelf = store.shelves[number];
  shelf.bytes += size_t{1} << number;
  shelf.first = new (block) Block{shelf.first};
}

}  // namespace ranklink::pool
