#pragma once

#include <algorithm>
#include <bit>
#include <memory>
#include <vector>

#include "base/buffer.h"
#include "base/pool.h"

namespace ranklink {

// The bytes of a stream that the peer has not acknowledged, as copies or in borrowed buffers.
class ReplayLog {
 public:
  // Positions in the stream.
  uint64_t start() const { return start_; }
  uint64_t end() const { return end_; }
  // The memory that the copies take.
  uint64_t allocated() const { return allocated_; }

  void borrow(Buffer bytes) {
    if (bytes.size > 0) parts_.push_back({bytes});
    end_ += bytes.size;
  }

  void copy(Buffer bytes) {
    if (bytes.size == 0) return;
    if (parts_.empty() || parts_.back().room() < bytes.size) parts_.push_back(allocate(bytes.size));
    parts_.back().append(bytes);
    end_ += bytes.size;
  }

  void copy_borrowed() {
    for (Part& part : parts_) {
      if (part.block) continue;
      Part copy = allocate(part.bytes.size);
      copy.append(part.bytes);
      part = std::move(copy);
    }
  }

  void drop_before(uint64_t position) {
    while (start_ < position) {
      Part& first = parts_.front();
      const uint64_t size = std::min(first.bytes.size, position - start_);
      first.bytes = first.bytes.after(size);
      start_ += size;
      if (first.bytes.size > 0) return;
      allocated_ -= first.block ? first.block.get_deleter().size : 0;
      parts_.pop_front();
    }
  }

  // The first pieces from a position on, at most `count` of them.
  std::vector<Buffer> from(uint64_t position, size_t count) const {
    std::vector<Buffer> pieces;
    uint64_t skip = position - start_;
    for (auto part = parts_.begin(); part != parts_.end() && pieces.size() < count; ++part) {
      const uint64_t skipped = std::min(skip, part->bytes.size);
      skip -= skipped;
      if (skipped < part->bytes.size) pieces.push_back(part->bytes.after(skipped));
    }
    return pieces;
  }

 private:
  // Small pieces share a block.
  static constexpr uint64_t kMinBlockBytes = 1024;

  struct GiveBack {
    size_t size;
    void operator()(std::byte* block) const { pool::give(block, size); }
  };

  struct Part {
    Buffer bytes;
    std::unique_ptr<std::byte, GiveBack> block = {nullptr, GiveBack{0}};  // Null if borrowed.

    uint64_t room() const {
      return block ? block.get() + block.get_deleter().size - (bytes.data + bytes.size) : 0;
    }
    void append(Buffer more) {
      std::memcpy(bytes.data + bytes.size, more.host(), more.size);
      bytes.size += more.size;
    }
  };

  Part allocate(uint64_t bytes) {
    const size_t size = std::bit_ceil(std::max(bytes, kMinBlockBytes));
    auto* const block = static_cast<std::byte*>(pool::take(size));
    allocated_ += size;
    return {host_buffer(block, 0), {block, GiveBack{size}}};
  }

  pool::Deque<Part> parts_;
  uint64_t start_ = 0;
  uint64_t end_ = 0;
  uint64_t allocated_ = 0;
};

}  // namespace ranklink
