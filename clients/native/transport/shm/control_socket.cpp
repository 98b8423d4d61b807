#include "transport/shm/control_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

namespace ranklink {
namespace {

// The msghdr of one message, with room for one descriptor.
struct Packet {
  explicit Packet(ControlMessage& message) : piece{&message, sizeof message} {
    header.msg_iov = &piece;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec piece;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header = {};
};

}  // namespace

void ControlSocket::send(const ControlMessage& message, int file) {
  ControlMessage copy = message;
  Packet packet(copy);
  if (file >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
    rights->cmsg_len = CMSG_LEN(sizeof file);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  } else {
    packet.header.msg_controllen = 0;
  }
  if (sendmsg(fd(), &packet.header, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) return;
  // If the peer has gone, receive() will find that out.
  const bool is_harmless = errno == EAGAIN || errno == EPIPE || errno == ECONNRESET;
  if (message.kind == ControlMessage::kDoorbell && !is_harmless) {
    failure_ = system_failure("cannot wake a peer through the channel's socket");
  }
}

bool ControlSocket::is_peer_gone() const {
  pollfd query{.fd = fd(), .events = POLLRDHUP};
  return poll(&query, 1, 0) == 1 && (query.revents & POLLRDHUP);
}

void ControlSocket::throw_if_failed() {
  if (failure_) throw *std::exchange(failure_, std::nullopt);
}

std::optional<ControlSocket::Received> ControlSocket::receive() {
  Received received{};
  Packet packet(received.message);
  const ssize_t got = recvmsg(fd(), &packet.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (got <= 0) {
    if (got == 0 || errno == ECONNRESET) {
      hung_up_ = true;
    } else if (errno != EAGAIN && errno != EINTR) {
      failure_ = system_failure("cannot read from the channel's socket");
    }
    return std::nullopt;
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int file;
    std::memcpy(&file, CMSG_DATA(rights), sizeof file);
    received.file = Fd(file);
  }
  return received;
}

}  // namespace ranklink
