#pragma once

#include <optional>

#include "base/fd.h"
#include "transport/segment.h"

namespace ranklink {

// The socket beside a shared-memory segment.
class NoteSocket {
 public:
  struct Received {
    Note note;
    Fd file;
  };

  explicit NoteSocket(Fd socket) : socket_(std::move(socket)) {}

  // A note that finds the socket full is dropped. A full socket rings the bell by itself, and
  // the other notes only open short cuts.
  void send(const Note& note, int file = -1);
  std::optional<Received> receive();

  bool hung_up() const { return hung_up_; }
  int fd() const { return socket_.get(); }

 private:
  Fd socket_;
  bool hung_up_ = false;
};

}  // namespace ranklink
