#pragma once

#include <sys/epoll.h>

#include "base/failure.h"
#include "base/fd.h"

namespace ranklink {

// An epoll set. Its own descriptor is readable while any member has an event.
class Poller {
 public:
  int fd() const { return file_.get(); }

  // Changes a member's events from `before` to `events`, where 0 means not in the set. A removal
  // never throws.
  void watch(int member, uint32_t before, uint32_t events, uint64_t id = 0) const {
    if (before == events) return;
    const int change = before == 0 ? EPOLL_CTL_ADD : events == 0 ? EPOLL_CTL_DEL : EPOLL_CTL_MOD;
    epoll_event event{.events = events, .data = {.u64 = id}};
    if (epoll_ctl(fd(), change, member, &event) == 0 || events == 0) return;
    throw system_failure(errno == ENOSPC
                             ? "cannot watch a descriptor; raise fs.epoll.max_user_watches"
                             : "cannot watch a descriptor");
  }

  void close() { file_ = {}; }

 private:
  Fd file_ = Fd::opened(epoll_create1(EPOLL_CLOEXEC), "cannot make an epoll set");
};

}  // namespace ranklink
