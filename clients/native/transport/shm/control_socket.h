#pragma once

#include <optional>

#include "base/failure.h"
#include "base/fd.h"
#include "transport/shm/segment.h"

namespace ranklink {

// The socket beside a shared-memory segment. It carries wake-ups and descriptors.
class ControlSocket {
 public:
  struct Received {
    ControlMessage message;
    Fd file;
  };

  explicit ControlSocket(Fd socket) : socket_(std::move(socket)) {}

  // A message is dropped if the socket is full. A full socket wakes the peer anyway, and the other
  // messages only enable direct copies.
  void send(const ControlMessage& message, int file = -1);
  std::optional<Received> receive();

  // Whether receive() has reached the end of the stream.
  bool hung_up() const { return hung_up_; }
  // Asks the kernel, and leaves the messages unread.
  bool is_peer_gone() const;
  // Whether a failed call may have lost a wake-up. Some callers of send() and receive() cannot
  // handle an exception, so the failure is kept for throw_if_failed().
  bool has_failed() const { return failure_.has_value(); }
  void throw_if_failed();
  int fd() const { return socket_.get(); }

 private:
  Fd socket_;
  bool hung_up_ = false;
  std::optional<Failure> failure_;
};

}  // namespace ranklink
