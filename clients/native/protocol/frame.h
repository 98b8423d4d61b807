// The framing that every transport carries. docs/wire.md gives each field's meaning.
#pragma once

#include <bit>
#include <cstdint>

namespace ranklink {

enum class Kind : uint8_t {
  kHello = 1,
  kMessage = 2,
  kOffer = 3,
  kAccept = 4,
  kData = 5,
  kPut = 6,
  kGet = 7,
  kReply = 8,
  kDone = 9,
  kNotify = 10,
  kCredit = 11,
  kSeal = 12,
  kClose = 13,
  kRevoke = 14,
  kRevoked = 15,
  kProbe = 16,
  kRefuse = 17,
};

// The outcome of a put or get at its target.
enum class Status : uint32_t { kOk = 0, kNoSuchRegion = 1, kOutOfRange = 2 };

// With 16 bytes of payload, a frame fits one cache line of shared memory.
struct Frame {
  static constexpr uint8_t kMore = 1;      // The put or get goes on in the next frame.
  static constexpr uint8_t kNotifies = 2;  // A Put that raises slot `arg` once it is in place.
  static constexpr uint8_t kBreaks = 4;    // A Seal whose sender has given up its own offers too.
  static constexpr uint8_t kRefuses = 8;   // A Hello from an end that handles kBreaks and kRefuse.
  // A collective's Message or Offer has each of these only if it holds for the sender, and was in
  // all that the sender has received in this collective.
  static constexpr uint8_t kShortcuts = 16;
  static constexpr uint8_t kEvenSplits = 32;

  Kind kind;
  uint8_t flags;
  uint16_t dtype;
  uint32_t arg;
  uint32_t payload;       // Bytes that follow, which lets a reader skip a kind it does not know.
  uint32_t high_context;  // A context has 64 bits, of which `arg` holds the lower half.
  uint64_t seq;
  uint64_t key;
  uint64_t value;

  uint64_t context() const { return uint64_t{high_context} << 32 | arg; }
  void set_context(uint64_t context) {
    arg = static_cast<uint32_t>(context);
    high_context = context >> 32;
  }
};
static_assert(sizeof(Frame) == 40 && std::endian::native == std::endian::little);

constexpr uint64_t kMagic = 0x6b6e696c6b6e6172;  // "ranklink"
constexpr uint32_t kFramingVersion = 1;

// An Offer's payload. A NIC's keys may follow.
struct OfferBody {
  uint64_t address;
  uint64_t detail;
};

// Longer transfers are split, so that a channel can close cleanly in the middle of one.
constexpr uint32_t kMaxPayload = 1 << 20;
constexpr uint32_t kNotifySlots = 64;

// Limits on what a sender may make its peer hold. Without credit, small messages go by rendezvous
// too. At the other two limits, requests wait at the sender.
constexpr uint64_t kInitialCredit = 2 << 20;
constexpr uint64_t kMaxOffers = 1 << 16;
constexpr uint64_t kMaxUnanswered = 4096;

// The credit that an eager message costs, including the receiver's bookkeeping.
constexpr uint64_t eager_cost(uint64_t size) { return size + 256; }

}  // namespace ranklink
