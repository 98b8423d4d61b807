// Memory that each thread keeps for reuse, so that a steady stream of transfers never calls malloc.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <string>
#include <vector>

namespace ranklink::pool {

void* take(size_t size);
// Any thread may return a block.
void give(void* block, size_t size);

template <class T>
struct Allocator {
  using value_type = T;

  Allocator() = default;
  template <class Other>
  Allocator(const Allocator<Other>&) {}

  T* allocate(size_t count) { return static_cast<T*>(take(count * sizeof(T))); }
  void deallocate(T* block, size_t count) { give(block, count * sizeof(T)); }
  bool operator==(const Allocator&) const = default;
};

template <class T>
using Vector = std::vector<T, Allocator<T>>;
template <class T>
using Deque = std::deque<T, Allocator<T>>;
// Most maps hold an entry or two, for which a tree is quicker than a hash table.
template <class Key, class Value>
using Map = std::map<Key, Value, std::less<Key>, Allocator<std::pair<const Key, Value>>>;
using String = std::basic_string<char, std::char_traits<char>, Allocator<char>>;

}  // namespace ranklink::pool
