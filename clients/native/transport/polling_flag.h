// A flag in shared memory that tells peers on this node whether a thread of this rank is polling,
// with a core to itself. If so, sending it frames may be quicker than a direct copy by system call.
#pragma once

#include <atomic>

#include "base/mapping.h"

namespace ranklink {

class PollingFlag {
 public:
  using Flag = std::atomic<uint32_t>;

  void show(bool is_polling) {
    if (flag().load(std::memory_order_relaxed) != is_polling) {
      flag().store(is_polling, std::memory_order_relaxed);
    }
  }
  int fd() const { return file_.get(); }
  void unshare() { file_ = {}; }

 private:
  Flag& flag() { return *reinterpret_cast<Flag*>(mapping_.data()); }

  Fd file_ = create_memfd("presence-of-ranklink", sizeof(Flag));
  Mapping mapping_{file_, sizeof(Flag)};
};

}  // namespace ranklink
