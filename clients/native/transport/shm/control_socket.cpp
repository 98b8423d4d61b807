#include "transport/shm/control_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

namespace ranklink {
namespace {

// A message of one note with room for one descriptor.
struct Packet {
  explicit Packet(Note& note) : piece{&note, sizeof note} {
    message.msg_iov = &piece;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec piece;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message = {};
};

}  // namespace

void NoteSocket::send(const Note& note, int file) {
  Note copy = note;
  Packet packet(copy);
  if (file >= 0) {
    cmsghdr* header = CMSG_FIRSTHDR(&packet.message);
    header->cmsg_len = CMSG_LEN(sizeof file);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &file, sizeof file);
  } else {
    packet.message.msg_controllen = 0;
  }
  if (sendmsg(fd(), &packet.message, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) return;
  // receive() finds out that a peer has gone.
  const bool is_harmless = errno == EAGAIN || errno == EPIPE || errno == ECONNRESET;
  if (note.kind == Note::kBell && !is_harmless) {
    failure_ = system_failure("cannot wake a peer through the channel's socket");
  }
}

bool NoteSocket::is_peer_gone() const {
  pollfd query{.fd = fd(), .events = POLLRDHUP};
  return poll(&query, 1, 0) == 1 && (query.revents & POLLRDHUP);
}

void NoteSocket::throw_if_failed() {
  if (failure_) throw *std::exchange(failure_, std::nullopt);
}

std::optional<NoteSocket::Received> NoteSocket::receive() {
  Received received{};
  Packet packet(received.note);
  const ssize_t got = recvmsg(fd(), &packet.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (got <= 0) {
    if (got == 0 || errno == ECONNRESET) {
      hung_up_ = true;
    } else if (errno != EAGAIN && errno != EINTR) {
      failure_ = system_failure("cannot read from the channel's socket");
    }
    return std::nullopt;
  }
  const cmsghdr* header = CMSG_FIRSTHDR(&packet.message);
  if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(int))) {
    int file;
    std::memcpy(&file, CMSG_DATA(header), sizeof file);
    received.file = Fd(file);
  }
  return received;
}

}  // namespace ranklink
