#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>

namespace {

struct Block {
  char* address;
  char* alias;
  size_t size;
  int device;
  int registrations = 0;
};

std::mutex mutex;
// Never destroyed, since streams may still run at exit.
auto& blocks = *new std::map<const void*, Block>;
using Range = std::pair<const void*, const void*>;
auto& unfinished = *new std::multiset<Range>;

Range range_of(const void* address, size_t size) {
  return {address, static_cast<const char*>(address) + size};
}

char* map(size_t size, int protection) {
  void* start = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<char*>(start);
}

Block* holder_of(const void* address) {
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return nullptr;
  Block& block = std::prev(after)->second;
  return address < block.address + block.size ? &block : nullptr;
}

[[noreturn]] void refuse_to_free(const void* address, const char* reason) {
  std::fprintf(stderr, "simulated device: freed %p, which %s\n", address, reason);
  std::abort();
}

}  // namespace

void* sim_allocate(size_t size, int device) {
  char* alias = map(size, PROT_READ | PROT_WRITE);
  void* address = alias ? sim_adopt(alias, size, device) : nullptr;
  if (alias && !address) munmap(alias, size);
  return address;
}

void* sim_adopt(void* host, size_t size, int device) {
  char* address = map(size, PROT_NONE);
  if (!address) return nullptr;
  std::lock_guard lock(mutex);
  blocks.emplace(address, Block{address, static_cast<char*>(host), size, device});
  return address;
}

void sim_free(void* address) {
  std::lock_guard lock(mutex);
  Block* block = holder_of(address);
  if (!block || block->address != address) refuse_to_free(address, "starts no block");
  if (block->registrations) refuse_to_free(address, "is still registered");
  munmap(block->address, block->size);
  munmap(block->alias, block->size);
  blocks.erase(address);
}

void* sim_alias(const void* address, size_t size) {
  std::lock_guard lock(mutex);
  Block* block = holder_of(address);
  if (!block) return nullptr;
  size_t offset = static_cast<const char*>(address) - block->address;
  return size <= block->size - offset ? block->alias + offset : nullptr;
}

bool sim_find(const void* address, SimBlock* found) {
  std::lock_guard lock(mutex);
  Block* block = holder_of(address);
  if (block) *found = {block->address, block->size, block->device};
  return block;
}

bool sim_register(const void* address) {
  std::lock_guard lock(mutex);
  Block* block = holder_of(address);
  if (block) ++block->registrations;
  return block;
}

bool sim_unregister(const void* address) {
  std::lock_guard lock(mutex);
  Block* block = holder_of(address);
  if (!block || !block->registrations) return false;
  --block->registrations;
  return true;
}

void sim_begin_writing(const void* address, size_t size) {
  std::lock_guard lock(mutex);
  unfinished.insert(range_of(address, size));
}

void sim_end_writing(const void* address, size_t size) {
  std::lock_guard lock(mutex);
  unfinished.extract(range_of(address, size));
}

bool sim_is_unfinished(const void* address, size_t size) {
  Range touched = range_of(address, size);
  std::lock_guard lock(mutex);
  return size && std::ranges::any_of(unfinished, [&](const Range& range) {
           return range.first < touched.second && touched.first < range.second;
         });
}
