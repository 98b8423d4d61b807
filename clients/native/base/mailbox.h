#pragma once

#include <sys/eventfd.h>

#include <mutex>
#include <string>
#include <vector>

#include "base/fd.h"

namespace ranklink {

// Readable from signal() until clear().
class EventFd {
 public:
  void signal() {
    std::lock_guard lock(mutex_);
    eventfd_write(fd(), 1);
  }
  void clear() const {
    eventfd_t count;
    eventfd_read(fd(), &count);
  }
  // Any thread may still call signal() afterwards.
  void close() {
    std::lock_guard lock(mutex_);
    file_ = {};
  }
  int fd() const { return file_.get(); }

 private:
  std::mutex mutex_;
  Fd file_ = Fd::opened(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot make an eventfd");
};

// Notices for Python, from threads that must never wait for the GIL.
class Mailbox {
 public:
  struct Notice {
    uint64_t id;       // Of a completed request, a stopped sequencer or a channel.
    std::string text;  // Why the channel takes a slower path; empty if its peer has hung up.
    uint32_t lost_paths = 0;
  };

  void post(Notice notice) {
    std::lock_guard lock(mutex_);
    if (notices_.empty()) wakeup_.signal();
    notices_.push_back(std::move(notice));
  }

  std::vector<Notice> collect() {
    std::lock_guard lock(mutex_);
    wakeup_.clear();
    return std::exchange(notices_, {});
  }

  int fd() const { return wakeup_.fd(); }
  void close() { wakeup_.close(); }

 private:
  EventFd wakeup_;
  std::mutex mutex_;
  std::vector<Notice> notices_;
};

}  // namespace ranklink
