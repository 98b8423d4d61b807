#include "transport/note_socket.h"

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
  sendmsg(fd(), &packet.message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

std::optional<NoteSocket::Received> NoteSocket::receive() {
  Received received{};
  Packet packet(received.note);
  const ssize_t got = recvmsg(fd(), &packet.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (got <= 0) {
    hung_up_ |= got == 0 || (errno != EAGAIN && errno != EINTR);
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
