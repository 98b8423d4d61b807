#include "protocol/sender.h"

#include "protocol/uploads.h"

namespace ranklink {
namespace {

// Enough frames to fill a gathering write. The rest of a batch is framed as these leave.
constexpr size_t kMaxQueuedFrames = 512;

Status status_of(const Frame& frame) {
  require(frame.arg <= static_cast<uint32_t>(Status::kOutOfRange), "an answer has a bad status");
  return static_cast<Status>(frame.arg);
}

Failure failure_of(Status status) {
  if (status == Status::kOutOfRange) return {Code::kInvalid, "the range lies outside the region"};
  return {Code::kStale, "the peer has withdrawn the region"};
}

uint32_t length_of(const Extent& piece) { return static_cast<uint32_t>(piece.local.size); }

}  // namespace

void Sender::post_seal(uint64_t context, const Seal& seal) {
  RequestPtr request = make_request(Op::kSeal, state_.peer);
  request->context = context;
  request->key = seal.number;
  request->detail = seal.breaks;
  request->dtype = static_cast<uint16_t>(seal.why.code);
  request->text = seal.why.text;
  post(std::move(request));
}

void Sender::release_held() {
  for (auto context = held_.begin(); context != held_.end();) {
    auto& requests = context->second;
    for (; !requests.empty(); requests.pop_front()) {
      const RequestPtr& request = requests.front();
      if (request->done()) continue;
      if (request->after && !state_.device->has_succeeded(*request->after)) break;
      queued_.push_back(request);
    }
    context = requests.empty() ? held_.erase(context) : std::next(context);
  }
}

// Requests start in order, which keeps a notify behind the data that it announces.
bool Sender::start_queued() {
  bool moved = false;
  while (!queued_.empty() && outbox_.size() < kMaxQueuedFrames) {
    const RequestPtr& request = queued_.front();
    const bool is_large = request->size() >= kMaxPayload;
    const Progress progress = request->done() ? Progress::kFinished : start(request);
    if (progress == Progress::kBlocked) break;
    moved = true;
    if (progress == Progress::kFinished) queued_.pop_front();
    if (progress == Progress::kUnfinished || is_large) break;
  }
  return moved;
}

Sender::Progress Sender::start(const RequestPtr& request) {
  const Op op = request->op;
  // The peer reads its region only as it writes the Reply. By then a later put could have changed
  // the bytes, or the peer itself could, on a later notify or message.
  if (unanswered_gets_ > 0 && op != Op::kGet) return Progress::kBlocked;
  // A copy must not overtake frames, nor frames what the NIC is copying.
  const bool may_copy = (op == Op::kPut || op == Op::kGet) && request->seq == 0 && unanswered_ == 0;
  if (may_copy && remote_memory_.start_put_or_get(request)) return Progress::kFinished;
  if (remote_memory_.has_puts_or_gets()) return Progress::kBlocked;
  if (may_copy && state_.direct() && !request->buffer().is_on_device()) {
    const Progress progress = copy_directly(request);
    is_copying_ = progress == Progress::kUnfinished;
    if (progress != Progress::kBlocked) return progress;
  }
  if (op == Op::kSend) return start_send(request);
  if (op == Op::kPut) return frame_put(request);
  if (op == Op::kGet) return frame_get(request);
  op == Op::kNotify ? frame_notify(request) : frame_seal_or_probe(request);
  return Progress::kFinished;
}

void Sender::await_answer(const RequestPtr& request) {
  request->started = true;
  request->seq = next_seq_++;
  awaited_.emplace(request->seq, request);
}

Sender::Progress Sender::start_send(const RequestPtr& send) {
  const uint64_t size = send->size();
  Frame frame{.flags = send->flags, .dtype = send->dtype, .seq = next_seq_, .key = send->key};
  frame.set_context(send->context);
  if (size <= state_.transport->eager_limit() && eager_cost(size) <= credit_) {
    credit_ -= eager_cost(size);
    send->started = true;
    send->seq = next_seq_++;
    frame.kind = Kind::kMessage;
    frame.payload = static_cast<uint32_t>(size);
    frame.value = send->detail;
    outbox_.push({frame, send->buffer(), send, /*completes=*/true});
    return Progress::kFinished;
  }
  if (offers_ == kMaxOffers) return Progress::kBlocked;
  ++offers_;
  await_answer(send);
  // Only a peer that can copy directly has any use for the address. At 0 its copy fails.
  const bool can_be_pulled = state_.direct() && !send->buffer().is_on_device();
  const OfferBody body{can_be_pulled ? send->buffer().address() : 0, send->detail};
  pool::String payload(reinterpret_cast<const char*>(&body), sizeof body);
  if (state_.nic_reaches(send->buffer())) payload += local_memory_.expose(*send);
  frame.kind = Kind::kOffer;
  frame.payload = payload.size();
  frame.value = size;
  outbox_.push({.frame = frame, .owned = std::move(payload)});
  return Progress::kFinished;
}

// kBlocked means that the rest must go as frames. If the request is invalid, their answer says why.
Sender::Progress Sender::copy_directly(const RequestPtr& request) {
  const auto extents = request->extents();
  std::array<Extent, kMaxPieces> pieces;
  size_t count = 0;
  Cursor cursor = request->sent;
  for (uint64_t room = DirectAccess::kMaxBytes;
       room > 0 && count < pieces.size() && !cursor.at_end(extents);) {
    pieces[count] = cursor.next(extents, room);
    room -= pieces[count++].local.size;
  }
  if (state_.direct()->copy(request->direction(), request->key, {pieces.data(), count},
                            request->size()) != Outcome::kCopied) {
    return Progress::kBlocked;
  }
  request->started = true;
  request->sent = request->received = cursor;
  if (!cursor.at_end(extents)) return Progress::kUnfinished;
  finish_copy(request);
  return Progress::kFinished;
}

void Sender::finish_copy(const RequestPtr& request) {
  request->slot == kNoSlot ? request->complete() : frame_notify(request);
}

void Sender::requeue(const RequestPtr& request, size_t position) {
  queued_.insert(queued_.begin() + position, request);
}

Sender::Progress Sender::frame_put(const RequestPtr& put) {
  if (put->seq == 0) {
    if (unanswered_ == kMaxUnanswered) return Progress::kBlocked;
    ++unanswered_;
    await_answer(put);
  }
  const auto extents = put->extents();
  while (outbox_.size() < kMaxQueuedFrames) {
    const Extent piece = put->sent.next(extents, kMaxPayload);
    const bool last = put->sent.at_end(extents);
    Frame frame{.kind = Kind::kPut,
                .flags = last ? uint8_t{0} : Frame::kMore,
                .payload = length_of(piece),
                .seq = put->seq,
                .key = put->key,
                .value = piece.offset};
    if (last && put->slot != kNoSlot) {
      frame.flags = Frame::kNotifies;
      frame.arg = put->slot;
    }
    outbox_.push({frame, piece.local, put});
    if (last) return Progress::kFinished;
  }
  return Progress::kUnfinished;
}

Sender::Progress Sender::frame_get(const RequestPtr& get) {
  if (unanswered_ == kMaxUnanswered) return Progress::kBlocked;
  if (get->seq == 0) await_answer(get);
  const auto extents = get->extents();
  while (unanswered_ < kMaxUnanswered && outbox_.size() < kMaxQueuedFrames) {
    const Extent piece = get->sent.next(extents, kMaxPayload);
    const bool last = get->sent.at_end(extents);
    ++unanswered_;
    ++unanswered_gets_;
    ++get->unanswered;
    outbox_.push({.frame = {.kind = Kind::kGet,
                            .flags = last ? uint8_t{0} : Frame::kMore,
                            .arg = length_of(piece),
                            .seq = get->seq,
                            .key = get->key,
                            .value = piece.offset}});
    if (last) return Progress::kFinished;
  }
  return Progress::kUnfinished;
}

void Sender::frame_seal_or_probe(const RequestPtr& request) {
  request->started = true;
  const bool is_seal = request->op == Op::kSeal;
  Frame frame{.kind = is_seal ? Kind::kSeal : Kind::kProbe,
              .flags = is_seal && request->detail ? Frame::kBreaks : uint8_t{0},
              .dtype = request->dtype,
              .payload = static_cast<uint32_t>(request->text.size()),
              .seq = is_seal ? next_seq_++ : 0,
              .key = request->key,
              .value = is_seal ? 0 : request->detail};
  frame.set_context(request->context);
  outbox_.push({.frame = frame,
                .request = request,
                .completes = true,
                .owned = pool::String(request->text)});
}

void Sender::frame_notify(const RequestPtr& request) {
  request->started = true;
  const Frame frame{
      .kind = Kind::kNotify, .arg = static_cast<uint32_t>(request->slot), .seq = next_seq_++};
  outbox_.push({.frame = frame, .request = request, .completes = true});
}

// A withdrawn request in the middle of the queue stays, and start_queued() skips it.
void Sender::drop_withdrawn() {
  while (!queued_.empty() && queued_.back()->done()) queued_.pop_back();
  while (!queued_.empty() && queued_.front()->done()) queued_.pop_front();
}

void Sender::cancel(const RequestPtr& send, const Failure& why) {
  const RequestPtr substitute = send->make_substitute(send->size());
  substitute->after = send->fill(*substitute, send->size(), state_.device);
  outbox_.replace(*send, substitute);
  if (const auto offer = awaited_.find(send->seq); offer != awaited_.end()) {
    offer->second = substitute;
    // The Offer has the old buffer's address, so the peer must ask for frames instead.
    if (DirectAccess* direct = state_.direct()) direct->allow_pulls(false);
    cancelled_offers_.insert(send->seq);
  }
  send->fail(why);
}

void Sender::fail(const Failure& why) {
  is_copying_ = false;
  for (const auto& [context, requests] : std::exchange(held_, {})) {
    for (const auto& request : requests) request->fail(why);
  }
  for (const auto& request : std::exchange(queued_, {})) request->fail(why);
  for (const auto& [seq, request] : std::exchange(awaited_, {})) request->fail(why);
}

void Sender::on_credit(const Frame& frame) {
  require(frame.value <= kInitialCredit - credit_, "more credit came back than was spent");
  credit_ += frame.value;
}

const RequestPtr& Sender::awaited(const Frame& answer, Op op) {
  const auto found = awaited_.find(answer.seq);
  require(found != awaited_.end() && found->second->op == op, "an answer matches no request");
  return found->second;
}

// Returns the send whose Offer the frame answers.
RequestPtr Sender::take_offered(const Frame& answer) {
  RequestPtr send = awaited(answer, Op::kSend);
  awaited_.erase(send->seq);
  local_memory_.unexpose(*send);
  --offers_;
  if (cancelled_offers_.erase(send->seq) && cancelled_offers_.empty() && state_.direct()) {
    state_.direct()->allow_pulls(true);
  }
  return send;
}

void Sender::on_accept(const Frame& frame) {
  const uint64_t copied = frame.value;
  require(copied == 0 || copied < awaited(frame, Op::kSend)->size(),
          "a message is accepted from beyond its end");
  const RequestPtr send = take_offered(frame);
  if (copied > 0) send->sent.next(send->extents(), copied);
  for (bool last = false; !last;) {
    const Extent piece = send->sent.next(send->extents(), kMaxPayload);
    last = send->sent.at_end(send->extents());
    const Frame data{.kind = Kind::kData, .payload = length_of(piece), .seq = send->seq};
    outbox_.push({data, piece.local, send, /*completes=*/last});
  }
}

void Sender::on_done(const Frame& frame) {
  const auto found = awaited_.find(frame.seq);
  const bool is_put = found != awaited_.end() && found->second->op == Op::kPut;
  const Status status = status_of(frame);
  const RequestPtr request = is_put ? found->second : take_offered(frame);
  if (is_put) {
    outbox_.settle();
    require(request->unwritten == 0 && request->sent.at_end(request->extents()),
            "a put is answered before it is sent");
    --unanswered_;
    awaited_.erase(found);
  }
  if (status != Status::kOk) request->failure = failure_of(status);
  request->complete();
}

Sink Sender::begin_reply(const Frame& frame) {
  Request& get = *awaited(frame, Op::kGet);
  require(get.unanswered > 0, "a get is answered before it is asked");
  const Extent piece = get.received.next(get.extents(), kMaxPayload);
  if (const Status status = status_of(frame); status != Status::kOk) {
    get.failure = failure_of(status);
    return {};
  }
  require(piece.local.size == frame.payload, "a get's answer has the wrong length");
  return Sink(piece.local);
}

void Sender::end_reply(const Frame& frame) {
  const auto found = awaited_.find(frame.seq);
  Request& get = *found->second;
  --unanswered_;
  --unanswered_gets_;
  --get.unanswered;
  if (!get.received.at_end(get.extents())) return;
  Uploads::complete(get);
  awaited_.erase(found);
}

}  // namespace ranklink
