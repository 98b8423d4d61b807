#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "base/failure.h"
#include "base/mailbox.h"
#include "base/pool.h"
#include "transport/transport.h"

namespace ranklink {

enum class Op : uint8_t { kSend, kRecv, kPut, kGet, kNotify, kWait, kSeal, kProbe, kCollective };

constexpr int kAnySource = -1;
constexpr int kNoSlot = -1;

// One operation. It completes exactly once, and its buffer is not touched after that.
class Request {
 public:
  // What was asked.
  Op op;
  int peer;  // A receive from any source gets its source here when it is matched.
  uint64_t context = 0;
  uint64_t key = 0;     // A message's tag, or a region's token.
  uint64_t detail = 0;  // More that a collective's messages must agree on.
  int slot = kNoSlot;
  uint16_t dtype = 0;
  Extent whole = {};          // The buffer; for a batch, only the total length.
  std::vector<Extent> batch;  // Replaces `whole` unless it is empty.
  Reduction reduction;
  std::string text;  // What a seal says.

  // How far it has come. The channel's lock covers these.
  bool started = false;
  uint64_t seq = 0;  // For a receive, that of the offer that it has accepted.
  // A waiting request's place in line. Once a receive is matched, its message's. The matcher's
  // lock covers a receive's.
  uint64_t order = 0;
  Cursor sent;
  Cursor received;
  uint64_t unwritten = 0;  // Frames in the outbox.
  uint64_t unanswered = 0;
  std::optional<Failure> failure;  // Read it only once done().

  // A substitute goes on with a message whose own request was cancelled (protocol_cancel.cpp).
  std::unique_ptr<std::byte[]> storage;
  // Links a substitute that is still reading and the receive that waits for it, both ways.
  std::shared_ptr<Request> partner;

  Request(Op op, int peer) : op(op), peer(peer) {}

  std::span<const Extent> extents() const {
    return batch.empty() ? std::span(&whole, 1) : std::span(batch);
  }

  // For a receive: takes the message's bytes from `offset` on.
  Sink sink_at(uint64_t offset) const {
    if (!whole.local) return {};
    Reduction rest = reduction;
    if (rest.kernel) rest.operand += offset;
    return Sink(whole.local + offset, rest);
  }

  bool done() const { return state_.load(std::memory_order_acquire) & kDone; }
  bool has_slept() const { return state_.load(std::memory_order_relaxed) & kSleeping; }
  void complete();
  void fail(const Failure& why);
  // For a receive: ends with the bytes, or the failure, of a substitute that has ended.
  void take_from(const Request& substitute);

  // Returns done(), early if a signal arrives.
  bool sleep_until(Time deadline);
  // Has `id` posted when the request completes. False if it has already.
  bool watch(Mailbox& mailbox, uint64_t id);

 private:
  static constexpr uint32_t kDone = 1;
  static constexpr uint32_t kSleeping = 2;
  static constexpr uint32_t kWatched = 4;

  std::atomic<uint32_t> state_ = 0;
  Mailbox* mailbox_ = nullptr;
  uint64_t id_ = 0;
};

using RequestPtr = std::shared_ptr<Request>;

inline RequestPtr make_request(Op op, int peer) {
  return std::allocate_shared<Request>(pool::Allocator<Request>(), op, peer);
}

}  // namespace ranklink
