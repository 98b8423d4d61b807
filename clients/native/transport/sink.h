#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

namespace ranklink {

// out = left ⊕ right, element by element, over `bytes` bytes. `out` may be either of the others,
// and none need be aligned.
using Kernel = void (*)(std::byte* out, const std::byte* left, const std::byte* right,
                        size_t bytes);

// How arriving elements are combined with those at `operand`. With no kernel they are just stored.
struct Reduction {
  Kernel kernel = nullptr;
  const std::byte* operand = nullptr;
  size_t element_bytes = 1;
};

// Where a transport puts what it reads, straight out of its own buffers. The default discards.
class Sink {
 public:
  Sink() = default;
  explicit Sink(void* into, Reduction reduction = {})
      : into_(static_cast<std::byte*>(into)), reduction_(reduction) {}

  // Where the next bytes may be written directly, or null. Call skip() afterwards.
  std::byte* target() const { return reduction_.kernel ? nullptr : into_; }
  void skip(size_t size) { into_ += size; }

  void take(const std::byte* from, size_t size) {
    if (!into_) return;
    if (reduction_.kernel) return reduce(from, size);
    std::memcpy(into_, from, size);
    skip(size);
  }

 private:
  // A transport's buffer may end in the middle of an element.
  void reduce(const std::byte* from, size_t size) {
    const size_t width = reduction_.element_bytes;
    if (carried_ > 0) {
      const size_t rest = std::min(size, width - carried_);
      std::memcpy(carry_.data() + carried_, from, rest);
      if ((carried_ += rest) < width) return;
      combine(carry_.data(), width);
      from += rest;
      size -= rest;
    }
    carried_ = size & (width - 1);
    combine(from, size - carried_);
    std::memcpy(carry_.data(), from + size - carried_, carried_);
  }

  void combine(const std::byte* from, size_t size) {
    reduction_.kernel(into_, reduction_.operand, from, size);
    reduction_.operand += size;
    skip(size);
  }

  std::byte* into_ = nullptr;
  Reduction reduction_;
  size_t carried_ = 0;
  std::array<std::byte, 16> carry_;
};

}  // namespace ranklink
