#pragma once

#include <optional>

#include "base/failure.h"
#include "base/fd.h"
#include "transport/shm/segment.h"

namespace ranklink {

// The socket beside a shared-memory segment.
class ControlSocket {
 public:
  struct Received {
    ControlMessage message;
    Fd file;
  };

  explicit ControlSocket(Fd socket) : socket_(std::move(socket)) {}

  // A note that finds the socket full is dropped. A full socket rings the bell by itself, and
  // the other notes only open short cuts.
  void send(const ControlMessage& message, int file = -1);
  std::optional<Received> receive();

  // Whether receive() has come to the end.
  bool hung_up() const { return hung_up_; }
  // Asks the kernel, and leaves the notes unread.
  bool is_peer_gone() const;
  // A call has failed in a way that may have lost a bell. Their callers cannot all take an
  // exception, so the failure waits here.
  bool has_failed() const { return failure_.has_value(); }
  void throw_if_failed();
  int fd() const { return socket_.get(); }

 private:
  Fd socket_;
  bool hung_up_ = false;
  std::optional<Failure> failure_;
};

}  // namespace ranklink
