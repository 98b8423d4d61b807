#include "transport/ascend/control.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstring>

namespace ranklink::ascend {
namespace {

constexpr size_t kMaxControlPayload = kMaxBatch * sizeof(Piece);
// One request is unanswered at most, so only a dead connection stays full.
constexpr int kSendPatienceMs = 10'000;

}  // namespace

Control::Control(Fd socket) : socket_(std::move(socket)) {
  const int on = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  // A reset leaves no socket in TIME_WAIT, and nothing that is unsent matters after a close.
  const linger reset{.l_onoff = 1, .l_linger = 0};
  setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
}

void Control::send(ControlMessage message) {
  std::string& bytes = message.payload;
  message.header.payload_bytes = bytes.size();
  bytes.insert(0, reinterpret_cast<const char*>(&message.header), sizeof message.header);
  while (is_open() && !bytes.empty()) {
    const auto sent =
        ::send(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    pollfd room{socket_.get(), POLLOUT};
    if (sent >= 0) {
      bytes.erase(0, sent);
    } else if (errno != EAGAIN || poll(&room, 1, kSendPatienceMs) == 0) {
      close();
    }
  }
}

std::optional<ControlMessage> Control::receive() {
  while (is_open()) {
    ControlMessage::Header header = {};
    inbox_.copy(reinterpret_cast<char*>(&header),
                inbox_.size() < sizeof header ? 0 : sizeof header);
    if (header.payload_bytes > kMaxControlPayload) break;
    if (const size_t size = sizeof header + header.payload_bytes; inbox_.size() >= size) {
      ControlMessage message{header, inbox_.substr(sizeof header, header.payload_bytes)};
      inbox_.erase(0, size);
      return message;
    }
    char bytes[4096];
    const ssize_t got = recv(socket_.get(), bytes, sizeof bytes, MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN) return {};
    if (got <= 0) break;
    inbox_.append(bytes, got);
  }
  close();
  return {};
}

void Control::wait(EventFd& wakeup, std::optional<Duration> limit) const {
  if (!is_open() && !limit) return;
  pollfd watched[] = {{wakeup.fd(), POLLIN}, {socket_.get(), POLLIN}};
  const int64_t nanoseconds = std::max(limit.value_or(0s), Duration()) / 1ns;
  const timespec time{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  ppoll(watched, 2, limit ? &time : nullptr, nullptr);
  if (watched[0].revents) wakeup.clear();
}

}  // namespace ranklink::ascend
