#pragma once

#include <sys/epoll.h>

#include "base/fd.h"

namespace ranklink {

// An epoll set. Its own descriptor is readable while any member has an event.
class Poller {
 public:
  int fd() const { return file_.get(); }

  // No events means that the descriptor is not in the set. Returns whether it worked.
  bool watch(int member, uint32_t before, uint32_t events, uint64_t id = 0) const {
    if (before == events) return true;
    const int change = before == 0 ? EPOLL_CTL_ADD : events == 0 ? EPOLL_CTL_DEL : EPOLL_CTL_MOD;
    epoll_event event{.events = events, .data = {.u64 = id}};
    return epoll_ctl(fd(), change, member, &event) == 0;
  }

  void close() { file_ = {}; }

 private:
  Fd file_ = Fd::opened(epoll_create1(EPOLL_CLOEXEC), "cannot make an epoll set");
};

}  // namespace ranklink
