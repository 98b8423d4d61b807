#include "transport/verbs/socket_path.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cstring>

#include "transport/tcp/tcp.h"

namespace ranklink {
namespace {

constexpr unsigned kTcpTimeoutMs = 3000;
constexpr size_t kMaxUnsentBytes = 256 << 10;

}  // namespace

SocketPath::SocketPath(Fd socket) : tcp_(open_tcp(std::move(socket))) {}

void SocketPath::set_impatient(bool is_impatient) {
  if (std::exchange(is_impatient_, is_impatient) == is_impatient) return;
  const unsigned milliseconds = is_impatient ? kTcpTimeoutMs : 0;
  setsockopt(tcp_->fd(), IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, sizeof milliseconds);
}

bool SocketPath::send(const PacketHeader& header, std::string_view payload) {
  if (unsent_.size() >= kMaxUnsentBytes && !flush()) return false;
  append({reinterpret_cast<const char*>(&header), sizeof header});
  append(payload);
  return true;
}

bool SocketPath::flush() {
  if (unsent_.empty()) return true;
  const Buffer piece = host_buffer(unsent_.data(), unsent_.size());
  return unsent_.erase(0, tcp_->write({&piece, 1})).empty();
}

bool SocketPath::fill(size_t size) {
  if (packet_.size() < size) packet_.resize(size);
  while (filled_ < size) {
    Sink sink(host_buffer(packet_.data() + filled_, size - filled_));
    const size_t got = tcp_->read(sink, size - filled_);
    if (got == 0) return false;
    filled_ += got;
  }
  return true;
}

std::optional<pool::String> SocketPath::receive() {
  PacketHeader header;
  if (is_bare_ || !fill(sizeof header)) return std::nullopt;
  std::memcpy(&header, packet_.data(), sizeof header);
  require(header.size <= kPacketPayloadBytes, "a packet is too long");
  if (!fill(sizeof header + header.size)) return std::nullopt;
  is_bare_ = !(header.flags & PacketHeader::kExtended);
  bare_position_ = header.position;
  filled_ = 0;
  return std::exchange(packet_, {});
}

size_t SocketPath::read_bare(Sink& sink, size_t size, uint64_t position) {
  require(bare_position_ <= position, "a move to TCP is out of sequence");
  for (Sink nowhere; bare_position_ < position;) {
    const size_t got = tcp_->read(nowhere, position - bare_position_);
    if (got == 0) return 0;
    bare_position_ += got;
  }
  return tcp_->read(sink, size);
}

}  // namespace ranklink
