#pragma once

#include <atomic>

#include "base/mailbox.h"

namespace ranklink {

// Lets any thread wake a channel that has stopped polling. It costs nothing while the channel
// polls.
class Waker {
 public:
  int fd() const { return event_.fd(); }
  void clear() const { event_.clear(); }

  bool is_asleep() const { return is_asleep_; }
  // After setting this, look for work once more.
  void set_asleep(bool is_asleep) { is_asleep_ = is_asleep; }
  void wake() {
    if (is_asleep_ && is_asleep_.exchange(false)) event_.signal();
  }

 private:
  EventFd event_;
  std::atomic<bool> is_asleep_ = false;
};

}  // namespace ranklink
