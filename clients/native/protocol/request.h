#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "base/failure.h"
#include "base/mailbox.h"
#include "base/pool.h"
#include "base/timeline.h"
#include "device/user.h"
#include "transport/transport.h"

namespace ranklink {

enum class Op : uint8_t { kSend, kRecv, kPut, kGet, kNotify, kWait, kSeal, kProbe, kCollective };

constexpr int kAnySource = -1;
constexpr int kNoSlot = -1;

class Request;
using RequestPtr = std::shared_ptr<Request>;

// A request completes exactly once, and its buffer is not touched after that.
class Request {
 public:
  // The caller sets these before posting.
  Op op;
  int peer;  // A receive from any source gets its source here when it is matched.
  uint64_t context = 0;
  uint64_t key = 0;     // A message's tag, or a region's token.
  uint64_t detail = 0;  // The second half of a collective's signature.
  int slot = kNoSlot;
  uint16_t dtype = 0;
  uint8_t flags = 0;          // Those of a message's frame. A receive gets them when it is matched.
  Extent whole = {};          // For a batch or a collective, only the size and location are set.
  std::vector<Extent> batch;  // Replaces `whole` unless it is empty.
  Reduction reduction;
  RemoteAccess::Use use = RemoteAccess::Use::kMessage;  // Of a send's buffer.
  std::string text;                                     // A Seal's reason.
  // What must end before the buffer is touched: the work on the caller's stream or, for a
  // substitute, the copy that fills it. It is null if there was none.
  DeviceWorkPtr after;
  // If set, the request adds a span to it as it completes. The span has these fields too.
  Timeline* timeline = nullptr;
  Time span_start;
  uint8_t span_kind = 0;

  // The channel's lock covers these.
  bool started = false;
  uint64_t seq = 0;  // For a receive, that of the Offer that it has accepted.
  // A waiting request's position in its queue. Once a receive is matched, that of its message.
  // For a receive, the matcher's lock covers this.
  uint64_t order = 0;
  Cursor sent;
  Cursor received;
  uint64_t unwritten = 0;          // Frames in the outbox.
  uint64_t unanswered = 0;         // Get frames.
  uint32_t uploading = 0;          // Copies in the channel's Uploads.
  bool has_arrived = false;        // Only those copies are left.
  std::optional<Failure> failure;  // Read it only once done().
  // A substitute that is still reading and the receive that waits for it point to each other.
  RequestPtr partner;

  Request(Op op, int peer) : op(op), peer(peer) {}

  const Buffer& buffer() const { return whole.local; }
  uint64_t size() const { return whole.local.size; }
  // A put's key is a token, which must not show in the daemon's reports.
  uint64_t shown_tag() const {
    const bool has_tag = op == Op::kSend || op == Op::kRecv || op == Op::kCollective;
    return has_tag ? key : std::max(slot, 0);
  }
  void time_in(Timeline* into, uint8_t kind) {
    timeline = into;
    span_start = Clock::now();
    span_kind = kind;
  }
  Direction direction() const { return op == Op::kPut ? Direction::kPut : Direction::kGet; }
  std::span<const Extent> extents() const {
    return batch.empty() ? std::span(&whole, 1) : std::span(batch);
  }

  // For a receive: takes the message's bytes from `offset` on.
  Sink sink_at(uint64_t offset) const {
    if (!buffer().data) return {};
    Reduction rest = reduction;
    if (rest.kernel) rest.operand += offset;
    return Sink(buffer().after(offset), rest);
  }

  // A caller that cancels a message half-way needs its buffer back at once, but the stream must go
  // on as the peer expects. So a substitute takes the request's place, with memory of its own and
  // a copy of the first `bytes` of the buffer.
  RequestPtr make_substitute(uint64_t bytes) const;
  // A device's bytes come later. This starts their copy, and returns null if none is needed.
  DeviceCopyPtr fill(const Request& substitute, uint64_t bytes, DeviceUser* device) const;
  // For a receive: completes with the bytes, or the failure, of a substitute that has completed.
  void take_from(const Request& substitute);

  bool done() const { return state_.load(std::memory_order_acquire) & kDone; }
  bool has_slept() const { return state_.load(std::memory_order_relaxed) & kSleeping; }
  // Whether it is waiting for the work on its caller's stream.
  bool awaits_stream() const { return after && !after->done() && !done(); }
  void complete();
  void fail(const Failure& why);

  // Returns done(), early if a signal arrives.
  bool sleep_until(Time deadline);
  // Has `id` posted to the mailbox on completion. False if the request has completed already.
  bool watch(Mailbox& mailbox, uint64_t id);

 private:
  static constexpr uint32_t kDone = 1;
  static constexpr uint32_t kSleeping = 2;
  static constexpr uint32_t kWatched = 4;

  void add_span() const;

  Chunk storage_;  // A substitute's memory.
  std::atomic<uint32_t> state_ = 0;
  Mailbox* mailbox_ = nullptr;
  uint64_t id_ = 0;
};

inline RequestPtr make_request(Op op, int peer) {
  return std::allocate_shared<Request>(pool::Allocator<Request>(), op, peer);
}

}  // namespace ranklink
