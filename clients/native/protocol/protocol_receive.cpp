// Reading frames and acting on them. Nothing in a frame is used before it is checked.
#include <algorithm>
#include <cstring>

#include "base/dtype.h"
#include "protocol/protocol.h"

namespace ranklink {
namespace {

// These bound how long one receive() holds the channel's lock.
constexpr size_t kFramesPerTurn = 256;
constexpr size_t kBytesPerTurn = 2 << 20;

constexpr size_t kLongestKeys = 256;

// Credit goes back in lumps, so that it costs a small message next to nothing.
constexpr uint64_t kRefundBytes = kEagerWindow / 8;

bool is_numbered(Kind kind) {
  return kind == Kind::kMessage || kind == Kind::kOffer || kind == Kind::kPut ||
         kind == Kind::kGet || kind == Kind::kNotify || kind == Kind::kSeal;
}

Matcher::Key key_of(const Frame& frame) { return {frame.context(), frame.key, frame.value}; }

Status status_of(const Frame& frame) {
  require(frame.arg <= static_cast<uint32_t>(Status::kOutOfRange), "an answer has a bad status");
  return static_cast<Status>(frame.arg);
}

Failure refusal(Status status) {
  if (status == Status::kOutOfRange) return {Code::kInvalid, "the range lies outside the region"};
  return {Code::kStale, "the peer has withdrawn the region"};
}

bool agree(const Request& receive, uint64_t size, uint16_t dtype) {
  return receive.whole.length == size && receive.dtype == dtype;
}

std::string describe(uint64_t size, uint16_t dtype) {
  return std::to_string(size / element_bytes(dtype)) + " x " + dtype_name(dtype) + " (" +
         std::to_string(size) + " bytes)";
}

}  // namespace

bool Protocol::receive() {
  if (!transport_) return false;
  if (failure_) {
    // Only the peer's hang-up is of interest now.
    Sink nowhere;
    return transport_->read(nowhere, kBytesPerTurn) > 0;
  }
  bool moved = false;
  for (size_t frames = 0, bytes = 0; frames < kFramesPerTurn && bytes < kBytesPerTurn; ++frames) {
    while (in_.header_read < sizeof(Frame)) {
      if (!read_header()) return moved;
      moved = true;
    }
    while (in_.left > 0) {
      if (!read_payload()) return moved;
      moved = true;
    }
    bytes += in_.frame.payload;
    end_frame();
    in_.header_read = 0;
    in_.request = nullptr;
  }
  return true;
}

bool Protocol::read_header() {
  Sink sink(reinterpret_cast<std::byte*>(&in_.frame) + in_.header_read);
  const size_t got = transport_->read(sink, sizeof(Frame) - in_.header_read);
  in_.header_read += got;
  if (in_.header_read == sizeof(Frame)) begin_frame();
  return got > 0;
}

bool Protocol::read_payload() {
  const size_t got = transport_->read(in_.sink, in_.left);
  in_.left -= got;
  return got > 0;
}

void Protocol::read_as_text() {
  in_.text.resize(in_.frame.payload);
  in_.sink = Sink(in_.text.data());
}

// Decides where the payload goes.
void Protocol::begin_frame() {
  if (!greeted_) check_greeting();
  require(in_.frame.payload <= kMaxPayload, "a frame is too long");
  in_.left = in_.frame.payload;
  in_.sink = {};
  if (is_numbered(in_.frame.kind)) check_sequence();
  switch (in_.frame.kind) {
    case Kind::kMessage:
      return begin_message();
    case Kind::kData:
      return begin_data();
    case Kind::kPut:
      return begin_put();
    case Kind::kReply:
      return begin_reply();
    case Kind::kOffer:
    case Kind::kSeal:
    case Kind::kRefuse:
    case Kind::kClose:
      return read_as_text();
    default:
      return;
  }
}

void Protocol::end_frame() {
  const Frame& frame = in_.frame;
  switch (frame.kind) {
    case Kind::kMessage:
      return end_message();
    case Kind::kOffer:
      return end_offer();
    case Kind::kAccept:
      return end_accept();
    case Kind::kData:
      return end_data();
    case Kind::kPut:
      return end_put();
    case Kind::kGet:
      return end_get();
    case Kind::kReply:
      return end_reply();
    case Kind::kDone:
      return end_done();
    case Kind::kNotify:
      return raise_slot(frame.arg);
    case Kind::kCredit:
      require(frame.value <= kEagerWindow - credit_, "more credit came back than was spent");
      credit_ += frame.value;
      return;
    case Kind::kRevoke:
      return end_revoke();
    case Kind::kRevoked:
      return end_revoked();
    case Kind::kSeal:
      return end_seal();
    case Kind::kProbe:
      return end_probe();
    case Kind::kRefuse:
      return end_refuse();
    case Kind::kClose:
      require(frame.arg <= static_cast<uint32_t>(kLastCode), "a close has an unknown reason");
      throw PeerClosed{{static_cast<Code>(frame.arg), std::string(in_.text)}};
    default:
      return;
  }
}

void Protocol::check_greeting() {
  const Frame& frame = in_.frame;
  require(frame.kind == Kind::kHello && frame.key == kMagic, "the stream starts with no greeting");
  if (frame.value > kFramingVersion || frame.arg == 0) {
    throw Failure{Code::kMismatch, "data framing version differs: rank " + std::to_string(peer_) +
                                       " speaks versions " + std::to_string(frame.value) + " to " +
                                       std::to_string(frame.arg) + ", and rank " +
                                       std::to_string(rank_) + " version " +
                                       std::to_string(kFramingVersion)};
  }
  greeted_ = true;
  peer_handles_seals_ = frame.flags & Frame::kRefuses;
}

void Protocol::check_sequence() {
  const Frame& frame = in_.frame;
  require(frame.seq == expected_seq_, "a frame is out of sequence");
  const bool has_parts = frame.kind == Kind::kPut || frame.kind == Kind::kGet;
  if (!has_parts || !(frame.flags & Frame::kMore)) ++expected_seq_;
}

void Protocol::fail_mismatch(const RequestPtr& receive, const Message& message) {
  const char* field = receive->dtype == message.dtype ? "size" : "dtype";
  const Failure mismatch{Code::kMismatch, std::string(field) + " differs: rank " +
                                              std::to_string(peer_) + " sends " +
                                              describe(message.size, message.dtype) + " and rank " +
                                              std::to_string(rank_) + " receives " +
                                              describe(receive->whole.length, receive->dtype)};
  const bool is_contained = can_break_group(receive->context);
  // The receive's caller may wake at once, and its next call must fail already.
  if (is_contained) break_group(receive->context, mismatch);
  receive->fail(mismatch);
  if (!is_contained) throw mismatch;
  drop(message, mismatch);
}

void Protocol::deliver(const RequestPtr& receive, Message& message) {
  if (!agree(*receive, message.size, message.dtype)) [[unlikely]] {
    fail_mismatch(receive, message);
  } else if (const RequestPtr& substitute = message.substitute) {
    if (substitute->done()) return receive->take_from(*substitute);
    substitute->partner = receive;
    receive->partner = substitute;
  } else if (!message.offered) {
    receive->sink_at(0).take(reinterpret_cast<const std::byte*>(message.bytes.data()),
                             message.size);
    receive->complete();
    refund(message.size);
  } else if (failure_) {
    receive->fail(*failure_);
  } else if (transport_->direct()) {
    pulls_.push_back({receive, message.seq, message.address});
  } else if (!remote() || !start_fetch(receive, message)) {
    accept(receive, message.seq);
  }
}

void Protocol::refund(uint64_t size) {
  refundable_ += eager_cost(size);
  if (refundable_ < kRefundBytes || failure_) return;
  outbox_.push_ahead({.frame = {.kind = Kind::kCredit, .value = refundable_}});
  window_used_ -= std::exchange(refundable_, 0);
}

void Protocol::begin_message() {
  const Frame& frame = in_.frame;
  window_used_ += eager_cost(frame.payload);
  require(window_used_ <= kEagerWindow, "messages have overrun the window");
  in_.request = matcher_->claim(key_of(frame), peer_);
  if (!in_.request) return read_as_text();
  if (!agree(*in_.request, frame.payload, frame.dtype)) [[unlikely]] {
    fail_mismatch(std::exchange(in_.request, nullptr), {peer_, frame.dtype, frame.payload});
    in_.is_dropped = true;
    return;
  }
  in_.sink = in_.request->sink_at(0);
}

void Protocol::end_message() {
  const Frame& frame = in_.frame;
  if (in_.request) {
    in_.request->complete();
    return refund(frame.payload);
  }
  if (std::exchange(in_.is_dropped, false)) return;
  // Its receive may have been posted while it was being read.
  Message message{.source = peer_, .dtype = frame.dtype, .size = frame.payload};
  message.bytes = std::exchange(in_.text, {});
  arrive(key_of(frame), message);
}

void Protocol::arrive(Matcher::Key key, Message& message) {
  if (const Failure* why = own_seal(key.context)) return drop(message, *why);
  if (const RequestPtr receive = matcher_->claim_or_hold(key, message)) deliver(receive, message);
}

void Protocol::end_offer() {
  const Frame& frame = in_.frame;
  require(++offers_in_ <= kMaxOffers, "too many messages are on offer");
  Message message{peer_, frame.dtype, frame.value, /*offered=*/true, frame.seq};
  OfferBody body = {};
  require(in_.text.size() >= sizeof body.address, "an offer has no address");
  const size_t known = in_.text.copy(reinterpret_cast<char*>(&body), sizeof body);
  message.address = body.address;
  if (remote()) message.bytes = in_.text.substr(known, kLongestKeys);
  arrive({frame.context(), frame.key, body.detail}, message);
}

const RequestPtr& Protocol::awaited(Op op) {
  const auto found = awaited_.find(in_.frame.seq);
  require(found != awaited_.end() && found->second->op == op, "an answer matches no request");
  return found->second;
}

// The send whose offer this frame answers.
RequestPtr Protocol::take_offered() {
  RequestPtr send = awaited(Op::kSend);
  awaited_.erase(send->seq);
  offered_.erase(send->seq);
  --offers_out_;
  if (stale_offers_.erase(send->seq) && stale_offers_.empty() && transport_->direct()) {
    transport_->direct()->allow_pulls(true);
  }
  return send;
}

void Protocol::end_accept() {
  const uint64_t had = in_.frame.value;
  require(had == 0 || had < awaited(Op::kSend)->whole.length,
          "a message is accepted from beyond its end");
  const RequestPtr send = take_offered();
  if (had > 0) send->sent.next(send->extents(), had);
  for (bool last = false; !last;) {
    const Extent piece = send->sent.next(send->extents(), kMaxPayload);
    last = send->sent.at_end(send->extents());
    const Frame frame{
        .kind = Kind::kData, .payload = static_cast<uint32_t>(piece.length), .seq = send->seq};
    outbox_.push({frame, piece.local, send, /*completes=*/last});
  }
}

void Protocol::begin_data() {
  const auto found = accepted_.find(in_.frame.seq);
  require(found != accepted_.end(), "data came for a message that was not accepted");
  in_.request = found->second;
  const Extent piece = in_.request->received.next(in_.request->extents(), in_.frame.payload);
  require(piece.length == in_.frame.payload, "a message is longer than its offer");
  require(piece.length % in_.request->reduction.element_bytes == 0, "data splits an element");
  in_.sink = in_.request->sink_at(piece.offset);
}

void Protocol::end_data() {
  if (!in_.request->received.at_end(in_.request->extents())) return;
  accepted_.erase(in_.frame.seq);
  in_.request->complete();
}

std::pair<Status, std::byte*> Protocol::locate(uint64_t length) const {
  const auto grant = grants_.find(in_.frame.key);
  if (grant == grants_.end()) return {Status::kNoSuchRegion, nullptr};
  if (!fits(in_.frame.value, length, grant->second.size)) return {Status::kOutOfRange, nullptr};
  return {Status::kOk, grant->second.data + in_.frame.value};
}

void Protocol::answer(Outbox::Entry entry) {
  require(outbox_.answers() < kMaxUnanswered, "too many puts and gets are unanswered");
  entry.answers = true;
  entry.frame.seq = in_.frame.seq;
  outbox_.push(std::move(entry));
}

void Protocol::begin_put() {
  if (put_status_ != Status::kOk) return;
  const auto [status, target] = locate(in_.frame.payload);
  put_status_ = status;
  in_.sink = Sink(target);
}

void Protocol::end_put() {
  if (in_.frame.flags & Frame::kMore) return;
  const Status status = std::exchange(put_status_, Status::kOk);
  answer({.frame = {.kind = Kind::kDone, .arg = static_cast<uint32_t>(status)}});
  if (status == Status::kOk && (in_.frame.flags & Frame::kNotifies)) raise_slot(in_.frame.arg);
}

void Protocol::end_get() {
  const uint32_t length = in_.frame.arg;
  require(length <= kMaxPayload, "a get asks for too much at once");
  const auto [status, source] = locate(length);
  const bool ok = status == Status::kOk;
  const Frame frame{
      .kind = Kind::kReply, .arg = static_cast<uint32_t>(status), .payload = ok ? length : 0};
  answer({.frame = frame, .borrowed = source, .region = ok ? in_.frame.key : 0});
}

void Protocol::begin_reply() {
  in_.request = awaited(Op::kGet);
  Request& get = *in_.request;
  require(get.unanswered > 0, "a get is answered before it is asked");
  const Extent piece = get.received.next(get.extents(), kMaxPayload);
  const Status status = status_of(in_.frame);
  if (status != Status::kOk) {
    get.failure = refusal(status);
    return;
  }
  require(piece.length == in_.frame.payload, "a get's answer has the wrong length");
  in_.sink = Sink(piece.local);
}

void Protocol::end_reply() {
  Request& get = *in_.request;
  --unanswered_;
  --unanswered_gets_;
  --get.unanswered;
  if (!get.received.at_end(get.extents())) return;
  awaited_.erase(get.seq);
  get.complete();
}

void Protocol::end_done() {
  const auto found = awaited_.find(in_.frame.seq);
  const bool is_put = found != awaited_.end() && found->second->op == Op::kPut;
  const Status status = status_of(in_.frame);
  const RequestPtr request = is_put ? found->second : take_offered();
  if (is_put) {
    require(request->unwritten == 0 && request->sent.at_end(request->extents()),
            "a put is answered before it is sent");
    --unanswered_;
    awaited_.erase(found);
  }
  if (status != Status::kOk) request->failure = refusal(status);
  request->complete();
}

void Protocol::raise_slot(uint32_t slot) {
  require(slot < kNotifySlots, "a notify names a slot that does not exist");
  const auto waiting = slot_waits_.lower_bound({slot, 0});
  if (waiting == slot_waits_.end() || waiting->first.first != static_cast<int>(slot)) {
    ++raised_[slot];
    return;
  }
  waiting->second->complete();
  slot_waits_.erase(waiting);
}

}  // namespace ranklink
