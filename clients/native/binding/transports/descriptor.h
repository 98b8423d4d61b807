#pragma once

#include <sys/socket.h>

#include <cerrno>
#include <optional>

#include "base/fd.h"

namespace ranklink {

// A descriptor from the daemon, on its way to a transport.
class Descriptor {
 public:
  explicit Descriptor(int number) : file_(number) {}

  int fd() const { return file_.get(); }
  Fd take() { return std::move(file_); }

  // A daemon can die having handed over only one end of a channel. So each rank sends a ready byte,
  // and uses the channel only once it has the peer's.
  void send_ready() const { send(fd(), "\1", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

  // Whether the peer has its end. Empty until its ready byte arrives or its socket closes.
  std::optional<bool> receive_ready() const {
    char byte;
    const ssize_t got = recv(fd(), &byte, 1, MSG_DONTWAIT);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
    return got == 1;
  }

 private:
  Fd file_;
};

}  // namespace ranklink
