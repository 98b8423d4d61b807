// The packets that carry a channel's stream. docs/wire.md gives the format.
#pragma once

#include <cstdint>

#include "transport/verbs/slots.h"

namespace ranklink {

struct PacketHeader {
  // The sender fills in the fields from `returns` on, takes control packets, and keeps to packets
  // on TCP. Earlier releases do none of that.
  static constexpr uint8_t kExtended = 1;
  static constexpr uint8_t kControl = 2;  // The bytes are for Recovery, not for the reader.
  static constexpr uint8_t kRelaxed = 4;  // Writes to the sender's memory can land out of order.

  uint64_t position;  // In the stream, of the first byte that follows.
  uint64_t read;      // How many of the peer's packets this end has finished with.
  uint16_t lost;
  uint16_t returns;  // How many times a path has come back.
  uint8_t flags;
  uint8_t message_bits;  // The sender's NICs take reads and writes of two to this power.
  uint16_t size;
};
static_assert(sizeof(PacketHeader) == 24);

constexpr size_t kPacketPayloadBytes = Slots::kBytes - sizeof(PacketHeader);

}  // namespace ranklink
