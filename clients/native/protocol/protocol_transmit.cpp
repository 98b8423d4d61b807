// Turning operations into frames and direct copies.
#include <algorithm>

#include "protocol/protocol.h"

namespace ranklink {
namespace {

// One direct copy holds the channel's lock, and holds up a revocation, for under a millisecond.
constexpr uint64_t kCopyBytes = 4 << 20;
// What is pulled in order to be reduced passes through a buffer that stays in the cache.
constexpr uint64_t kReduceBytes = 256 << 10;
// Enough frames to fill a gathering write; the rest of a batch is framed as these leave.
constexpr size_t kStagedFrames = 512;

}  // namespace

bool Protocol::transmit() {
  if (!transport_) return false;
  const bool pulled = !pulls_.empty() && pull();
  const bool received = !flights_.empty() && land_flights();
  const bool started = !queued_.empty() && start_queued();
  return outbox_.flush(*transport_) || pulled || received || started;
}

// Operations start in order, which is what keeps a notify behind its data.
bool Protocol::start_queued() {
  bool moved = false;
  while (!queued_.empty() && outbox_.size() < kStagedFrames) {
    const bool is_large = queued_.front()->whole.length >= kMaxPayload;
    const Step step = queued_.front()->done() ? Step::kFinished : start(queued_.front());
    if (step == Step::kBlocked) break;
    moved = true;
    if (step == Step::kFinished) queued_.pop_front();
    if (step == Step::kUnfinished || is_large) break;
  }
  return moved;
}

Protocol::Step Protocol::start(const RequestPtr& request) {
  // The peer reads its region only as it writes the Reply. By then a later put could have changed
  // the bytes, or the peer itself, on a later notify or message.
  if (unanswered_gets_ > 0 && request->op != Op::kGet) return Step::kBlocked;
  if (!keys_.empty() && (request->op == Op::kPut || request->op == Op::kGet) && request->seq == 0 &&
      unanswered_ == 0 && start_flight(request)) {
    return Step::kFinished;
  }
  // What goes as frames must not overtake what a NIC is copying.
  if (one_sided_flights_ > 0) return Step::kBlocked;
  switch (request->op) {
    case Op::kSend:
      return start_send(request);
    case Op::kPut:
    case Op::kGet:
      // A direct copy must not overtake one that went as frames.
      if (request->seq == 0 && unanswered_ == 0 && transport_->direct()) {
        const Step step = copy_directly(request);
        copying_ = step == Step::kUnfinished;
        if (step != Step::kBlocked) return step;
      }
      return request->op == Op::kPut ? frame_put(request) : frame_get(request);
    case Op::kSeal:
    case Op::kProbe:
      frame_news(request);
      return Step::kFinished;
    default:
      frame_notify(request);
      return Step::kFinished;
  }
}

Protocol::Step Protocol::start_send(const RequestPtr& send) {
  const uint64_t size = send->whole.length;
  const bool eager = size <= transport_->eager_limit() && eager_cost(size) <= credit_;
  if (!eager && offers_out_ == kMaxOffers) return Step::kBlocked;
  send->started = true;
  send->seq = next_seq_++;
  Frame frame{.dtype = send->dtype, .seq = send->seq, .key = send->key, .value = send->detail};
  frame.in(send->context);
  if (eager) {
    credit_ -= eager_cost(size);
    frame.kind = Kind::kMessage;
    frame.payload = static_cast<uint32_t>(size);
    outbox_.push({frame, send->whole.local, send, /*completes=*/true});
  } else {
    ++offers_out_;
    awaited_.emplace(send->seq, send);
    // Only a peer on this machine has any use for the address.
    const uint64_t address =
        transport_->direct() ? reinterpret_cast<uint64_t>(send->whole.local) : 0;
    const OfferBody body{address, send->detail};
    pool::String whereabouts(reinterpret_cast<const char*>(&body), sizeof body);
    if (remote()) whereabouts += expose_message(*send);
    frame.kind = Kind::kOffer;
    frame.value = size;
    frame.payload = whereabouts.size();
    outbox_.push({.frame = frame, .owned = std::move(whereabouts)});
  }
  return Step::kFinished;
}

// kBlocked means that what is left must go as frames, whose answer also explains any refusal.
Protocol::Step Protocol::copy_directly(const RequestPtr& request) {
  const auto extents = request->extents();
  std::array<Extent, DirectAccess::kMaxExtents> pieces;
  size_t count = 0;
  Cursor cursor = request->sent;
  for (uint64_t room = kCopyBytes; room > 0 && count < pieces.size() && !cursor.at_end(extents);) {
    pieces[count] = cursor.next(extents, room);
    room -= pieces[count++].length;
  }
  const auto direction = request->op == Op::kPut ? Direction::kPut : Direction::kGet;
  if (transport_->direct()->copy(direction, request->key, {pieces.data(), count},
                                 request->whole.length) != Outcome::kCopied) {
    return Step::kBlocked;
  }
  request->started = true;
  request->sent = request->received = cursor;
  if (!cursor.at_end(extents)) return Step::kUnfinished;
  if (request->slot == kNoSlot) {
    request->complete();
  } else {
    frame_notify(request);
  }
  return Step::kFinished;
}

Protocol::Step Protocol::frame_put(const RequestPtr& put) {
  if (put->seq == 0) {
    if (unanswered_ == kMaxUnanswered) return Step::kBlocked;
    ++unanswered_;
    put->started = true;
    put->seq = next_seq_++;
    awaited_.emplace(put->seq, put);
  }
  const auto extents = put->extents();
  while (outbox_.size() < kStagedFrames) {
    const Extent piece = put->sent.next(extents, kMaxPayload);
    const bool last = put->sent.at_end(extents);
    Frame frame{.kind = Kind::kPut,
                .flags = last ? uint8_t{0} : Frame::kMore,
                .payload = static_cast<uint32_t>(piece.length),
                .seq = put->seq,
                .key = put->key,
                .value = piece.offset};
    if (last && put->slot != kNoSlot) {
      frame.flags = Frame::kNotifies;
      frame.arg = put->slot;
    }
    outbox_.push({frame, piece.local, put});
    if (last) return Step::kFinished;
  }
  return Step::kUnfinished;
}

Protocol::Step Protocol::frame_get(const RequestPtr& get) {
  if (unanswered_ == kMaxUnanswered) return Step::kBlocked;
  if (get->seq == 0) {
    get->started = true;
    get->seq = next_seq_++;
    awaited_.emplace(get->seq, get);
  }
  const auto extents = get->extents();
  while (unanswered_ < kMaxUnanswered && outbox_.size() < kStagedFrames) {
    const Extent piece = get->sent.next(extents, kMaxPayload);
    const bool last = get->sent.at_end(extents);
    ++unanswered_;
    ++unanswered_gets_;
    ++get->unanswered;
    outbox_.push({.frame = {.kind = Kind::kGet,
                            .flags = last ? uint8_t{0} : Frame::kMore,
                            .arg = static_cast<uint32_t>(piece.length),
                            .seq = get->seq,
                            .key = get->key,
                            .value = piece.offset}});
    if (last) return Step::kFinished;
  }
  return Step::kUnfinished;
}

void Protocol::frame_news(const RequestPtr& request) {
  request->started = true;
  const bool is_seal = request->op == Op::kSeal;
  Frame frame{.kind = is_seal ? Kind::kSeal : Kind::kProbe,
              .flags = is_seal && request->detail ? Frame::kBreaks : uint8_t{0},
              .dtype = request->dtype,
              .payload = static_cast<uint32_t>(request->text.size()),
              .seq = is_seal ? next_seq_++ : 0,
              .key = request->key,
              .value = is_seal ? 0 : request->detail};
  outbox_.push({.frame = frame.in(request->context),
                .request = request,
                .completes = true,
                .owned = pool::String(request->text)});
}

void Protocol::frame_notify(const RequestPtr& request) {
  request->started = true;
  const Frame frame{
      .kind = Kind::kNotify, .arg = static_cast<uint32_t>(request->slot), .seq = next_seq_++};
  outbox_.push({.frame = frame, .request = request, .completes = true});
}

bool Protocol::pull() {
  Pull& pull = pulls_.front();
  const uint64_t size = pull.receive->whole.length;
  if (!pull_piece(pull, std::min(size - pull.done, kCopyBytes))) {
    accept(pull.receive, pull.seq, pull.done);
  } else if (pull.done == size) {
    finish_fetch(pull.receive, pull.seq);
  } else {
    return true;
  }
  pulls_.pop_front();
  return true;
}

bool Protocol::pull_piece(Pull& pull, uint64_t length) {
  if (!pull.receive->whole.local && length > 0) {
    // Its collective has failed, so nothing needs the rest.
    pull.done = pull.receive->whole.length;
    return true;
  }
  thread_local std::vector<std::byte> staging;
  Sink sink = pull.receive->sink_at(pull.done);
  const bool is_staged = pull.receive->reduction.kernel;
  if (is_staged) {
    length = std::min(length, kReduceBytes);
    staging.resize(kReduceBytes);
  }
  std::byte* into = is_staged ? staging.data() : sink.target();
  if (transport_->direct()->pull(into, pull.address + pull.done, length,
                                 pull.receive->whole.length) != Outcome::kCopied) {
    return false;
  }
  if (is_staged) sink.take(into, length);
  pull.done += length;
  return true;
}

void Protocol::finish_fetch(const RequestPtr& receive, uint64_t seq) {
  --offers_in_;
  outbox_.push_ahead({.frame = {.kind = Kind::kDone, .seq = seq}});
  receive->complete();
}

void Protocol::accept(const RequestPtr& receive, uint64_t seq, uint64_t from) {
  if (from > 0) receive->received.next(receive->extents(), from);
  receive->seq = seq;
  accepted_.emplace(seq, receive);
  --offers_in_;
  outbox_.push_ahead({.frame = {.kind = Kind::kAccept, .seq = seq, .value = from}});
}

}  // namespace ranklink
