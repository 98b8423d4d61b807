#pragma once

#include <string>
#include <string_view>

#include "base/pool.h"
#include "transport/transport.h"
#include "transport/verbs/packet.h"

namespace ranklink {

// A channel's last path. It carries packets as the others do, so that the channel can leave it
// again. An earlier release sends one header instead, and then the bare stream.
class SocketPath {
 public:
  explicit SocketPath(Fd socket);

  Transport& stream() const { return *tcp_; }
  // While this is on, the connection fails if the peer's kernel is silent for 3 s.
  void set_impatient(bool is_impatient);

  // False if too much is waiting for flush().
  bool send(const PacketHeader& header, std::string_view payload);
  void append(std::string_view bytes) { unsent_ += bytes; }
  // Returns whether everything has been written.
  bool flush();
  bool is_flushed() const { return unsent_.empty(); }

  // The next packet, with its header, if all of it has come. Throws once the connection has ended.
  std::optional<pool::String> receive();
  bool is_bare() const { return is_bare_; }
  // Reads the bare stream, less what precedes `position`.
  size_t read_bare(Sink& sink, size_t size, uint64_t position);

 private:
  bool fill(size_t size);

  const std::unique_ptr<Transport> tcp_;
  bool is_impatient_ = false;
  std::string unsent_;
  pool::String packet_;
  size_t filled_ = 0;
  bool is_bare_ = false;
  uint64_t bare_position_ = 0;
};

}  // namespace ranklink
