// What a Client and the peer's Server say to each other. docs/wire.md describes it.
#pragma once

#include <optional>
#include <string>

#include "base/clock.h"
#include "base/mailbox.h"

namespace ranklink::ascend {

// Names a region or a send buffer to the peer.
struct Keys {
  uint64_t exposure;  // They are numbered from 1.
  uint64_t block;
  uint64_t address;  // 0 for host memory.
  uint64_t size;
  uint32_t is_message;
  uint32_t is_device_data;  // If not, and the other end is host memory too, frames are as good.
};

// Bytes of an exposure in host memory. Those of one request lie end to end in the staging block.
struct Piece {
  uint64_t exposure;
  uint64_t offset;
  uint64_t size;
};
// The most in one request, and the most operations that the NIC is given at once.
constexpr size_t kMaxBatch = 1024;

struct ControlMessage {
  enum class Kind : uint32_t {
    kAttach = 1,
    kAttached = 2,
    kDetach = 3,
    kDetached = 4,
    kFetch = 5,
    kStore = 6,
    kCopied = 7,
  };
  struct Header {
    Kind kind;
    uint32_t payload_bytes;
    uint32_t path;
    uint32_t physical_id;
    uint64_t value;
  };

  Header header;
  std::string payload;
};

// One thread uses it.
class Control {
 public:
  explicit Control(Fd socket);

  // False once the peer has closed the connection, or has broken its rules.
  bool is_open() const { return bool(socket_); }
  void close() { socket_ = {}; }

  void send(ControlMessage message);
  std::optional<ControlMessage> receive();
  // Returns when there may be a message, `wakeup` has been signalled, or the time is over.
  void wait(EventFd& wakeup, std::optional<Duration> limit = {}) const;

 private:
  Fd socket_;
  std::string inbox_;
};

}  // namespace ranklink::ascend
