#include "protocol/protocol.h"

namespace ranklink {
namespace {

// These bound how long one receive() holds the channel's lock.
constexpr size_t kFramesPerCall = 256;
constexpr size_t kBytesPerCall = 2 << 20;

bool is_numbered(Kind kind) {
  return kind == Kind::kMessage || kind == Kind::kOffer || kind == Kind::kPut ||
         kind == Kind::kGet || kind == Kind::kNotify || kind == Kind::kSeal;
}

}  // namespace

void Protocol::connect(Transport& transport) {
  state_.transport = &transport;
  state_.healing = transport.healing();
  outbox_.push({.frame = {.kind = Kind::kHello,
                          .flags = is_default_ ? Frame::kRefuses : uint8_t{0},
                          .arg = kFramingVersion,
                          .key = kMagic,
                          .value = 1}});
  if (failure()) return send_close();
  local_memory_.on_connect();
}

void Protocol::disconnect() {
  state_.transport = nullptr;
  state_.healing = nullptr;
}

void Protocol::post(RequestPtr request) {
  if (request->op == Op::kWait && slots_.try_take(request->slot)) {
    request->complete();
  } else if (failure()) {
    request->fail(*failure());
  } else if (request->op == Op::kWait) {
    slots_.wait(std::move(request));
  } else if (const Failure* why = receiver_.seals().either(request->context)) {
    request->fail(*why);
  } else if (is_subgroup(request->context) && !is_collective(request->context) &&
             matcher_->has_closed(request->context)) {
    // Another thread has closed the group since this send was checked.
    request->fail(group_is_closed());
  } else {
    sender_.post(std::move(request));
  }
}

bool Protocol::transmit() {
  if (!uploads_.empty()) [[unlikely]]
    uploads_.collect();
  if (receiver_.awaits_substitute()) [[unlikely]]
    resume();
  if (!state_.transport) return false;
  if (sender_.is_holding()) [[unlikely]]
    sender_.release_held();
  const bool pulled = receiver_.is_pulling();
  if (pulled) receiver_.pull();
  const bool collected = remote_memory_.has_transfers() && collect_nic_transfers();
  const bool started = sender_.has_queued() && sender_.start_queued();
  return outbox_.flush(*state_.transport) || pulled || collected || started;
}

// A delivery may add uploads, which must be watched too.
void Protocol::resume() {
  uploads_.collect();
  receiver_.deliver_parked();
  uploads_.collect();
}

bool Protocol::collect_nic_transfers() {
  size_t requeued = 0;
  return remote_memory_.collect([&](const RequestPtr& request, uint64_t offer, bool is_copied) {
    if (request->op == Op::kRecv) {
      is_copied ? receiver_.finish_copy(request, offer) : receiver_.accept(request, offer);
    } else {
      is_copied ? sender_.finish_copy(request) : sender_.requeue(request, requeued++);
    }
  });
}

bool Protocol::receive() {
  if (!state_.transport) return false;
  Transport& transport = *state_.transport;
  if (failure()) {
    // Keep reading, only to notice when the peer hangs up.
    Sink nowhere;
    return transport.read(nowhere, kBytesPerCall) > 0;
  }
  bool moved = false;
  for (size_t frames = 0, bytes = 0; frames < kFramesPerCall && bytes < kBytesPerCall; ++frames) {
    while (!inbound_.has_header()) {
      if (!inbound_.read_header(transport)) return moved;
      if (inbound_.has_header()) on_header();
      moved = true;
    }
    while (inbound_.left() > 0) {
      if (!inbound_.read_payload(transport)) return moved;
      moved = true;
    }
    if (inbound_.is_staged() || !uploads_.empty()) [[unlikely]] {
      if (!upload_payload()) return moved;
    }
    bytes += inbound_.frame().payload;
    on_payload();
    inbound_.next();
  }
  return true;
}

// Starts a staged payload's copy to the device. Returns whether the frame may take effect: what
// follows a put or a get must see its bytes.
bool Protocol::upload_payload() {
  const Frame& frame = inbound_.frame();
  const bool is_put = frame.kind == Kind::kPut, is_reply = frame.kind == Kind::kReply;
  if (inbound_.is_staged()) {
    auto [target, chunk] = inbound_.take_staged();
    RequestPtr request = is_put ? nullptr : is_reply ? sender_.get_of(frame) : receiver_.reading();
    uploads_.add(state_.device->copier().upload(target, std::move(chunk)), request, frame.key);
  }
  uploads_.collect();
  if (is_put && !(frame.flags & Frame::kMore)) return uploads_.empty();
  if (is_draining_) return true;
  // A peer that gives up a put takes this end's hang-up to mean that no more of it will land.
  if (frame.kind == Kind::kClose) return uploads_.empty();
  return is_reply && sender_.is_last(frame) ? uploads_.empty() : uploads_.has_room();
}

void Protocol::on_header() {
  if (!state_.has_hello) check_hello();
  inbound_.begin_payload();
  if (is_numbered(inbound_.frame().kind)) check_sequence();
  choose_destination();
  if (inbound_.is_for_device()) [[unlikely]]
    inbound_.stage(state_.device->copier().pool());
}

// The owners check each field before they use it.
void Protocol::choose_destination() {
  const Frame& frame = inbound_.frame();
  switch (frame.kind) {
    case Kind::kMessage:
      return receiver_.begin_message(frame);
    case Kind::kData:
      return receiver_.begin_data(frame);
    case Kind::kPut:
      return local_memory_.begin_put(frame);
    case Kind::kReply:
      return inbound_.read_into(sender_.begin_reply(frame));
    case Kind::kOffer:
    case Kind::kSeal:
    case Kind::kRefuse:
    case Kind::kClose:
      return inbound_.read_as_text();
    default:
      return;
  }
}

void Protocol::on_payload() {
  const Frame& frame = inbound_.frame();
  switch (frame.kind) {
    case Kind::kMessage:
      return receiver_.end_message(frame);
    case Kind::kOffer:
      return receiver_.on_offer(frame);
    case Kind::kData:
      return receiver_.end_data(frame);
    case Kind::kSeal:
      return receiver_.on_seal(frame, inbound_.reason(frame.dtype));
    case Kind::kProbe:
      return receiver_.on_probe(frame);
    case Kind::kAccept:
      return sender_.on_accept(frame);
    case Kind::kDone:
      return sender_.on_done(frame);
    case Kind::kRefuse:
      return sender_.on_refuse(frame, inbound_.reason(frame.dtype));
    case Kind::kReply:
      return sender_.end_reply(frame);
    case Kind::kCredit:
      return sender_.on_credit(frame);
    case Kind::kNotify:
      return slots_.raise(frame.arg);
    case Kind::kPut:
      return local_memory_.end_put(frame);
    case Kind::kGet:
      return local_memory_.on_get(frame);
    case Kind::kRevoked:
      return local_memory_.on_revoked(frame);
    case Kind::kRevoke:
      return remote_memory_.on_revoke(frame);
    case Kind::kClose:
      throw PeerClosed{inbound_.reason(frame.arg, "a close has an unknown reason")};
    default:
      return;
  }
}

void Protocol::check_hello() {
  const Frame& frame = inbound_.frame();
  require(frame.kind == Kind::kHello && frame.key == kMagic, "the stream starts with no greeting");
  if (frame.value > kFramingVersion || frame.arg == 0) {
    using std::to_string;
    throw Failure{Code::kMismatch, "data framing version differs: rank " + to_string(state_.peer) +
                                       " speaks versions " + to_string(frame.value) + " to " +
                                       to_string(frame.arg) + ", and rank " +
                                       to_string(state_.rank) + " version " +
                                       to_string(kFramingVersion)};
  }
  state_.has_hello = true;
  state_.peer_handles_seals = frame.flags & Frame::kRefuses;
}

void Protocol::check_sequence() {
  const Frame& frame = inbound_.frame();
  require(frame.seq == expected_seq_, "a frame is out of sequence");
  const bool has_parts = frame.kind == Kind::kPut || frame.kind == Kind::kGet;
  if (!has_parts || !(frame.flags & Frame::kMore)) ++expected_seq_;
}

bool Protocol::withdraw(const RequestPtr& request, const Failure& why) {
  if (request->started || request->op == Op::kRecv) return false;
  if (request->op == Op::kWait) slots_.withdraw(*request);
  request->fail(why);
  sender_.drop_withdrawn();
  return true;
}

void Protocol::give_back(const Request& request) {
  if (has_discarded_) return;
  request.op == Op::kWait ? slots_.raise(request.slot) : receiver_.give_back(request);
}

void Protocol::fail(const Failure& why) {
  if (failure()) return;
  state_.failure = why;
  // A failed request gives its buffer back, so the peer and the NIC must lose access first.
  local_memory_.revoke_all();
  remote_memory_.fail(why);
  outbox_.abandon(why);
  inbound_ = {};
  sender_.fail(why);
  slots_.fail(why);
  receiver_.fail(why);
}

void Protocol::discard_received() {
  // By a second time, the matcher may hold the messages of this channel's successor.
  if (std::exchange(has_discarded_, true)) return;
  matcher_->take_all(state_.peer, kEveryContext);
  slots_.discard_raised();
  receiver_.discard_parked();
}

void Protocol::send_close() {
  const pool::String text(failure()->text, 0, kMaxPayload);
  outbox_.push({.frame = {.kind = Kind::kClose,
                          .arg = static_cast<uint32_t>(failure()->code),
                          .payload = static_cast<uint32_t>(text.size())},
                .owned = text});
}

}  // namespace ranklink
