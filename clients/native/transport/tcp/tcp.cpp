#include "transport/tcp/tcp.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "base/failure.h"

namespace ranklink {
namespace {

// One system call fetches a header with its payload, or several small frames.
constexpr size_t kStageBytes = 64 << 10;
// From this size a read goes straight to its destination: the extra copy would cost more than the
// system call that it saves.
constexpr size_t kUnstagedBytes = 16 << 10;
// Large payloads tend to follow each other. So after one, a few reads stage little but the headers.
constexpr size_t kHeaderStageBytes = 256;
constexpr int kHeaderReads = 4;
// Up to this size, the kernel takes one buffer more quickly than a list of them.
constexpr size_t kJoinedBytes = 1024;
// Below this, a rendezvous costs more than a copy at the receiver.
constexpr size_t kTcpEagerLimit = 256 << 10;

bool is_cut(int error) {
  return error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
}

class Tcp final : public Transport {
 public:
  explicit Tcp(Fd socket) : socket_(std::move(socket)), stage_(new std::byte[kStageBytes]) {
    const int on = 1;
    setsockopt(fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }

  // A reset leaves no socket in TIME_WAIT, so churn cannot use up ports. Linux still lets the peer
  // read the bytes that its kernel has acknowledged.
  ~Tcp() override {
    const linger reset{.l_onoff = 1, .l_linger = 0};
    if (delivered()) setsockopt(fd(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  }

  size_t write(std::span<const Buffer> pieces) override {
    // read() reports a lost peer, after handing over what the peer did send.
    const ssize_t sent = send_pieces(pieces);
    if (sent < 0 && is_cut(errno)) cut_by_ = errno;
    return std::max<ssize_t>(sent, 0);
  }

  size_t read(Sink& sink, size_t size) override {
    const bool is_large = size >= kUnstagedBytes && sink.target();
    if (is_large) header_reads_ = kHeaderReads;
    if (staged_.empty()) {
      if (is_large) {
        const size_t got = receive(sink.target(), size);
        sink.skip(got);
        return got;
      }
      // A short read emptied the socket, so asking again at once would only delay the caller.
      if (std::exchange(emptied_, false)) return 0;
      const size_t limit =
          header_reads_ > 0 ? std::min(size + kHeaderStageBytes, kStageBytes) : kStageBytes;
      staged_ = {stage_.get(), receive(stage_.get(), limit)};
      if (staged_.empty()) return 0;
      emptied_ = staged_.size() < limit;
      header_reads_ -= header_reads_ > 0;
    }
    size = std::min(size, staged_.size());
    sink.take(host_buffer(staged_.data(), size));
    staged_ = staged_.subspan(size);
    return size;
  }

  bool delivered() override {
    int unacknowledged = 0;
    return ioctl(fd(), SIOCOUTQ, &unacknowledged) != 0 || unacknowledged == 0;
  }

  Silence silence() override {
    tcp_info info = {};
    socklen_t size = sizeof info;
    getsockopt(fd(), IPPROTO_TCP, TCP_INFO, &info, &size);
    const auto heard = std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv);
    // Nothing reads an idle rail, so this is also how its reset shows.
    const unsigned tries = info.tcpi_retransmits + info.tcpi_probes;
    return {std::chrono::milliseconds(heard), info.tcpi_state == TCP_CLOSE ? UINT8_MAX : tries};
  }

  int fd() const override { return socket_.get(); }
  void on_event() override { emptied_ = false; }
  uint32_t stop_polling(bool writing) override {
    if (!staged_.empty()) return 0;
    return writing ? EPOLLIN | EPOLLOUT : EPOLLIN;
  }

  size_t eager_limit() const override { return kTcpEagerLimit; }

 private:
  ssize_t send_pieces(std::span<const Buffer> pieces) {
    constexpr int kFlags = MSG_DONTWAIT | MSG_NOSIGNAL;
    iovec vectors[kMaxPieces];
    size_t size = 0;
    for (size_t i = 0; i < pieces.size(); ++i) {
      vectors[i] = {pieces[i].host(), pieces[i].size};
      size += pieces[i].size;
    }
    if (size <= kJoinedBytes) {
      std::byte joined[kJoinedBytes];
      return send(fd(), joined, Source(pieces).copy_to(host_buffer(joined, size)), kFlags);
    }
    const msghdr message{.msg_iov = vectors, .msg_iovlen = pieces.size()};
    return sendmsg(fd(), &message, kFlags);
  }

  size_t receive(std::byte* into, size_t size) {
    const ssize_t got = recv(fd(), into, size, MSG_DONTWAIT);
    if (got > 0) return got;
    const int error = got == 0 ? cut_by_ : errno;
    if (error == 0) throw Failure{Code::kHangup, "its connection closed"};
    if (error == EAGAIN || error == EINTR) return 0;
    throw Failure{is_cut(error) ? Code::kCut : Code::kHangup,
                  "its connection failed (" + describe_errno(error) + ")"};
  }

  Fd socket_;
  std::unique_ptr<std::byte[]> stage_;
  std::span<std::byte> staged_;
  bool emptied_ = false;
  int header_reads_ = 0;
  int cut_by_ = 0;  // A socket reports its error only once, and a write may get it first.
};

}  // namespace

std::unique_ptr<Transport> open_tcp(Fd socket) { return std::make_unique<Tcp>(std::move(socket)); }

}  // namespace ranklink
