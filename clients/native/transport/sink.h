#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "base/buffer.h"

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

// The destination of the bytes that a transport reads. The default one discards them.
class Sink {
 public:
  Sink() = default;
  explicit Sink(Buffer into, Reduction reduction = {}) : into_(into), reduction_(reduction) {}

  // Where a system call may write the next bytes, or null. Call skip() afterwards.
  std::byte* target() const { return reduction_.kernel ? nullptr : into_.host(); }
  const Buffer& destination() const { return into_; }
  void skip(size_t size) { into_ = into_.after(size); }

  void take(Buffer from) {
    if (!into_.data) return;
    if (reduction_.kernel) return reduce(from.host(), from.size);
    copy_bytes(into_, from);
    skip(from.size);
  }

 private:
  // The bytes may end in the middle of an element, whose start is then kept in `carry_`.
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
    reduction_.kernel(into_.host(), reduction_.operand, from, size);
    reduction_.operand += size;
    skip(size);
  }

  Buffer into_ = {};
  Reduction reduction_;
  size_t carried_ = 0;
  std::array<std::byte, 16> carry_;
};

// The reverse: hands out the bytes of a write's pieces, in order.
class Source {
 public:
  explicit Source(std::span<const Buffer> pieces) : pieces_(pieces) {}

  bool empty() const { return pieces_.empty(); }

  // Steps over at most `limit` bytes of the current piece, and returns them.
  Buffer next(uint64_t limit) {
    const Buffer part = pieces_[0].slice(used_, std::min(limit, pieces_[0].size - used_));
    if ((used_ += part.size) == pieces_[0].size) {
      pieces_ = pieces_.subspan(1);
      used_ = 0;
    }
    return part;
  }

  // Copies as many bytes as fit, and returns their number.
  size_t copy_to(Buffer into) {
    size_t copied = 0;
    while (copied < into.size && !empty()) {
      const Buffer part = next(into.size - copied);
      copy_bytes(into.after(copied), part);
      copied += part.size;
    }
    return copied;
  }

 private:
  std::span<const Buffer> pieces_;
  uint64_t used_ = 0;
};

}  // namespace ranklink
