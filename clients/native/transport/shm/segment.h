// The layout of a shared-memory channel: a memfd that starts out as zeros, and a SOCK_SEQPACKET
// socket. Side 0 is the lower rank.
#pragma once

#include <atomic>
#include <cstdint>

#include "transport/shm/ring.h"

namespace ranklink {

// Lets the peer copy to and from one region, and lets the owner know when it has stopped.
struct Guard {
  std::atomic<uint64_t> token;  // 0 when unused or revoked.
  std::atomic<uint64_t> users;  // Raised by the peer before it checks the token.
  std::atomic<uint64_t> address;
  std::atomic<uint64_t> size;
};

// What one end writes for the other to read.
struct Side {
  static constexpr uint32_t kWantsData = 1;
  static constexpr uint32_t kWantsRoom = 2;
  static constexpr size_t kGuards = 1024;

  alignas(Ring::kLine) std::atomic<uint32_t> asleep;  // A peer that clears it sends a Doorbell.
  std::atomic<uint32_t> closed;                       // Offered send buffers may have been freed.
  std::atomic<uint32_t> fenced;  // The peer must give up even a put that it has begun.
  alignas(Ring::kLine) Guard guards[kGuards];
  Ring ring;
};

struct Segment {
  Side sides[2];
};

// A packet on the control socket.
struct ControlMessage {
  enum Kind : uint32_t {
    kDoorbell = 0,
    kPid = 1,  // Process `number` holds `value` at `address`.
    kMap = 2,  // The memfd in this packet is guard `number`'s region: token `value`, `size` bytes.
    kUnmap = 3,         // Guard `number` is revoked.
    kPollingFlag = 4,   // The memfd in this packet holds the sender's PollingFlag.
    kGroupSegment = 5,  // The memfd in this packet, of `size` bytes, is for context `value`.
  };

  uint32_t kind;
  uint32_t number;
  uint64_t value;
  uint64_t address;
  uint64_t size;
};

}  // namespace ranklink
