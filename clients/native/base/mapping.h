#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/fd.h"

namespace ranklink {

// A shared mapping of a memfd that is sealed against shrinking, so touching it cannot fault.
class Mapping {
 public:
  // Throws unless `file` is sealed and holds at least `size` bytes.
  Mapping(const Fd& file, size_t size);
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}
  Mapping& operator=(Mapping&&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  std::byte* data_;
  size_t size_;
};

// Allocates the file's first `size` bytes now. That charges them to this process instead of the
// file's maker, and turns a shortage into an error instead of a later SIGBUS.
void reserve(const Fd& file, size_t size);

// The limit on file size, which covers memfds.
uint64_t largest_file();

// A sealed, reserved memfd.
Fd create_memfd(const char* name, size_t size);

}  // namespace ranklink
