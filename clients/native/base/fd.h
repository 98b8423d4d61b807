#pragma once

#include <utility>

namespace ranklink {

// How many forks lie between the process that loaded this module and the current one.
unsigned fork_depth();

// Owns a descriptor, and closes it in a forked child: a child that kept a channel's socket open
// would hide its parent's death from the peer.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int number);
  Fd(Fd&& other) noexcept : number_(std::exchange(other.number_, -1)), depth_(other.depth_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(number_, other.number_);
    std::swap(depth_, other.depth_);
    return *this;
  }
  ~Fd();

  // Takes the result of a call that opens a descriptor, and throws if it failed.
  static Fd opened(int result, const char* what);

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
  unsigned depth_ = 0;
};

}  // namespace ranklink
