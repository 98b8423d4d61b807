#include "protocol/receiver.h"

#include <algorithm>
#include <bit>

#include "base/dtype.h"

namespace ranklink {
namespace {

// Credit is returned in batches, so that a small message rarely causes a Credit frame.
constexpr uint64_t kCreditBatch = kInitialCredit / 8;
// A message that is pulled and reduced passes through a buffer that stays in the cache.
constexpr uint64_t kReduceBytes = 256 << 10;
constexpr size_t kMaxKeysBytes = 256;

Matcher::Key key_of(const Frame& frame) { return {frame.context(), frame.key, frame.value}; }

bool agree(const Request& receive, uint64_t size, uint16_t dtype) {
  return receive.size() == size && receive.dtype == dtype;
}

std::string describe(uint64_t size, uint16_t dtype) {
  return std::to_string(size / element_bytes(dtype)) + " x " + dtype_name(dtype) + " (" +
         std::to_string(size) + " bytes)";
}

}  // namespace

void Receiver::begin_message(const Frame& frame) {
  credit_used_ += eager_cost(frame.payload);
  require(credit_used_ <= kInitialCredit, "messages have overrun the window");
  reading_ = matcher_.claim(key_of(frame), state_.peer);
  if (!reading_) return inbound_.read_as_text();
  if (!agree(*reading_, frame.payload, frame.dtype)) [[unlikely]] {
    fail_mismatch(std::exchange(reading_, nullptr), {state_.peer, frame.dtype, frame.payload});
    is_dropping_ = true;
    return;
  }
  if (reading_->buffer().is_on_device()) return inbound_.read_as_text();
  reading_->flags = frame.flags;
  inbound_.read_into(reading_->sink_at(0));
}

void Receiver::end_message(const Frame& frame) {
  if (reading_ && !reading_->buffer().is_on_device()) {
    std::exchange(reading_, nullptr)->complete();
    return return_credit(frame.payload);
  }
  if (std::exchange(is_dropping_, false)) return;
  Message message{
      .source = state_.peer, .dtype = frame.dtype, .size = frame.payload, .flags = frame.flags};
  message.bytes = inbound_.take_text();
  if (reading_) return deliver(std::exchange(reading_, nullptr), message);
  // A receive may have been posted while the payload was being read.
  match(key_of(frame), message);
}

void Receiver::on_offer(const Frame& frame) {
  require(++offers_ <= kMaxOffers, "too many messages are on offer");
  Message message{state_.peer, frame.dtype, frame.value, /*offered=*/true, frame.seq};
  message.flags = frame.flags;
  const pool::String& payload = inbound_.text();
  OfferBody body = {};
  require(payload.size() >= sizeof body.address, "an offer has no address");
  const size_t body_bytes = payload.copy(reinterpret_cast<char*>(&body), sizeof body);
  message.address = body.address;
  if (state_.remote()) message.bytes = payload.substr(body_bytes, kMaxKeysBytes);
  match({frame.context(), frame.key, body.detail}, message);
}

void Receiver::match(Matcher::Key key, Message& message) {
  if (const Failure* why = seals_.own(key.context)) return drop(message, *why);
  if (const RequestPtr receive = matcher_.claim_or_hold(key, message)) deliver(receive, message);
}

void Receiver::deliver(const RequestPtr& receive, Message& message) {
  const bool is_on_device = receive->buffer().is_on_device();
  receive->flags = message.flags;
  if (!agree(*receive, message.size, message.dtype)) [[unlikely]] {
    fail_mismatch(receive, message);
  } else if (is_on_device && must_park(*receive, message)) {
    parked_.push_back({receive, std::move(message)});
  } else if (receive->after && receive->after->done() && receive->after->failure()) {
    receive->fail(*receive->after->failure());
    throw *receive->after->failure();
  } else if (const RequestPtr& substitute = message.substitute) {
    if (is_on_device && !substitute->failure) return upload(receive, substitute->buffer());
    if (substitute->done()) return receive->take_from(*substitute);
    substitute->partner = receive;
    receive->partner = substitute;
  } else if (!message.offered) {
    const Buffer bytes = host_buffer(message.bytes.data(), message.size);
    if (is_on_device) {
      upload(receive, bytes);
    } else {
      receive->sink_at(0).take(bytes);
      receive->complete();
    }
    return_credit(message.size);
  } else if (state_.failure) {
    receive->fail(*state_.failure);
  } else if (state_.direct() && !is_on_device && message.address != 0) {
    start_pull_or_accept(receive, message);
  } else if (!remote_memory_.start_receive(receive, message.seq, message.bytes)) {
    accept(receive, message.seq);
  }
}

bool Receiver::must_park(const Request& receive, const Message& message) {
  const RequestPtr& substitute = message.substitute;
  if (substitute && !substitute->done()) return awaits_substitute_ = true;
  const bool is_lost =
      substitute ? substitute->failure.has_value() : message.offered && state_.failure;
  return !is_lost && receive.after && !state_.device->has_ended(*receive.after);
}

void Receiver::deliver_parked() {
  awaits_substitute_ = false;
  std::optional<Failure> failure;
  for (auto& [receive, message] : std::exchange(parked_, {})) {
    try {
      deliver(receive, message);
    } catch (const Failure& why) {
      failure = why;
    }
  }
  if (failure) throw *failure;
}

void Receiver::discard_parked() {
  for (const Parked& parked : std::exchange(parked_, {})) parked.receive->fail(*state_.failure);
}

void Receiver::upload(const RequestPtr& receive, Buffer bytes) {
  Copier& copier = state_.device->copier();
  Chunk chunk = copier.pool().take(bytes.size);
  copy_bytes(chunk.buffer, bytes);
  uploads_.add(copier.upload(receive->buffer(), std::move(chunk)), receive);
  Uploads::complete(*receive);
}

void Receiver::fail_mismatch(const RequestPtr& receive, const Message& message) {
  const std::string field = receive->dtype == message.dtype ? "size" : "dtype";
  const Failure mismatch{Code::kMismatch, field + " differs: rank " + std::to_string(state_.peer) +
                                              " sends " + describe(message.size, message.dtype) +
                                              " and rank " + std::to_string(state_.rank) +
                                              " receives " +
                                              describe(receive->size(), receive->dtype)};
  const bool breaks_only_group = can_break_group(receive->context);
  // The group breaks first, because the receive's caller may wake at once and call again.
  if (breaks_only_group) break_group(receive->context, mismatch);
  receive->fail(mismatch);
  if (!breaks_only_group) throw mismatch;
  drop(message, mismatch);
}

void Receiver::return_credit(uint64_t size) {
  credit_to_return_ += eager_cost(size);
  if (credit_to_return_ < kCreditBatch || state_.failure) return;
  outbox_.push_ahead({.frame = {.kind = Kind::kCredit, .value = credit_to_return_}});
  credit_used_ -= std::exchange(credit_to_return_, 0);
}

void Receiver::start_pull_or_accept(const RequestPtr& receive, const Message& message) {
  const PullChoice::Kind kind{static_cast<int>(std::bit_width(message.size)),
                              is_collective(receive->context), receive->reduction.kernel != nullptr,
                              sender_.has_offers()};
  // Frames would have to wait for a peer that is not polling.
  if (state_.direct()->is_peer_polling() && !pull_choice_.begin(kind, message.seq, Clock::now())) {
    return accept(receive, message.seq);
  }
  pulls_.push_back({receive, message.seq, message.address});
}

void Receiver::pull() {
  Pull& pull = pulls_.front();
  if (!pull_piece(pull)) {
    accept(pull.receive, pull.offer, pull.done);
  } else if (pull.done == pull.receive->size()) {
    pull_choice_.end(pull.offer, pull.done, Clock::now());
    finish_copy(pull.receive, pull.offer);
  } else {
    return;
  }
  pulls_.pop_front();
}

// False if the rest must come as frames.
bool Receiver::pull_piece(Pull& pull) {
  const Request& receive = *pull.receive;
  const uint64_t left = receive.size() - pull.done;
  if (!receive.buffer().data && left > 0) {
    // This is the substitute of a failed collective's receive, so nothing needs the rest.
    pull.done = receive.size();
    return true;
  }
  thread_local std::vector<std::byte> staging;
  const bool is_staged = receive.reduction.kernel;
  if (is_staged) staging.resize(kReduceBytes);
  const Buffer into =
      is_staged ? host_buffer(staging.data(), std::min(left, kReduceBytes))
                : receive.buffer().slice(pull.done, std::min(left, DirectAccess::kMaxBytes));
  if (state_.direct()->pull(into, pull.address + pull.done) != Outcome::kCopied) {
    return false;
  }
  if (is_staged) receive.sink_at(pull.done).take(into);
  pull.done += into.size;
  return true;
}

void Receiver::finish_copy(const RequestPtr& receive, uint64_t offer) {
  --offers_;
  outbox_.push_ahead({.frame = {.kind = Kind::kDone, .seq = offer}});
  receive->complete();
}

void Receiver::accept(const RequestPtr& receive, uint64_t offer, uint64_t from) {
  if (from > 0) receive->received.next(receive->extents(), from);
  receive->seq = offer;
  accepted_.emplace(offer, receive);
  --offers_;
  outbox_.push_ahead({.frame = {.kind = Kind::kAccept, .seq = offer, .value = from}});
}

void Receiver::begin_data(const Frame& frame) {
  const auto found = accepted_.find(frame.seq);
  require(found != accepted_.end(), "data came for a message that was not accepted");
  reading_ = found->second;
  const Extent piece = reading_->received.next(reading_->extents(), frame.payload);
  require(piece.local.size == frame.payload, "a message is longer than its offer");
  require(frame.payload % reading_->reduction.element_bytes == 0, "data splits an element");
  inbound_.read_into(reading_->sink_at(piece.offset));
}

void Receiver::end_data(const Frame& frame) {
  const RequestPtr receive = std::exchange(reading_, nullptr);
  if (!receive->received.at_end(receive->extents())) return;
  accepted_.erase(frame.seq);
  if (state_.direct()) pull_choice_.end(frame.seq, receive->size(), Clock::now());
  Uploads::complete(*receive);
}

// Cancels a receive on a device whose message is still on the host, and says whether it was one.
bool Receiver::unpark(const RequestPtr& receive, const Failure& why) {
  if (reading_ == receive && inbound_.frame().kind == Kind::kMessage) {
    std::exchange(reading_, nullptr)->fail(why);
    return true;
  }
  const auto parked = std::ranges::find(parked_, receive, &Parked::receive);
  if (parked == parked_.end()) return false;
  Message message = std::move(parked->message);
  parked_.erase(parked);
  receive->fail(why);
  if (is_collective(receive->context) || seals_.own(receive->context)) {
    drop(message, why);
  } else if (const RequestPtr next = matcher_.claim_or_restore(*receive, message)) {
    deliver(next, message);
  }
  return true;
}

bool Receiver::cancel(const RequestPtr& receive, const Failure& why) {
  if (receive->buffer().is_on_device() && unpark(receive, why)) return true;
  RequestPtr substitute = std::exchange(receive->partner, nullptr);
  if (substitute) {
    substitute->partner = nullptr;
  } else if (!(substitute = replace(receive))) {
    return false;
  }
  if (!is_collective(receive->context)) restore(*receive, std::move(substitute));
  receive->fail(why);
  return true;
}

// Returns the substitute that now reads the message, or null while a NIC is writing to the buffer.
RequestPtr Receiver::replace(const RequestPtr& receive) {
  const bool is_reading = reading_ == receive;
  const auto accepted = accepted_.find(receive->seq);
  if (!is_reading && accepted == accepted_.end()) {
    if (receive->has_arrived) {
      RequestPtr substitute = substitute_for(*receive, receive->size());
      Uploads::complete(*substitute);
      return substitute;
    }
    const auto pull = std::ranges::find(pulls_, receive, &Pull::receive);
    if (pull == pulls_.end()) return nullptr;
    return pull->receive = receive->make_substitute(pull->done);
  }
  const bool is_eager = accepted == accepted_.end();
  const uint64_t framed = is_eager ? receive->size() : receive->received.position(receive->size());
  const uint64_t arrived = framed - (is_reading ? inbound_.left() : 0);
  if (is_reading && inbound_.is_staged()) {
    auto [target, chunk] = inbound_.take_staged();
    uploads_.add(state_.device->copier().upload(target, std::move(chunk)), receive);
  }
  RequestPtr substitute = substitute_for(*receive, arrived);
  if (!is_eager) accepted->second = substitute;
  if (is_reading) {
    reading_ = substitute;
    inbound_.read_into(substitute->sink_at(arrived));
  }
  return substitute;
}

RequestPtr Receiver::substitute_for(const Request& receive, uint64_t arrived) {
  RequestPtr substitute = receive.make_substitute(arrived);
  if (auto copy = receive.fill(*substitute, arrived, state_.device)) {
    uploads_.add(std::move(copy), substitute);
  }
  return substitute;
}

void Receiver::give_back(const Request& receive) {
  RequestPtr substitute = substitute_for(receive, receive.size());
  Uploads::complete(*substitute);
  restore(receive, std::move(substitute));
}

void Receiver::restore(const Request& receive, RequestPtr substitute) {
  Message message{state_.peer, receive.dtype, receive.size()};
  message.substitute = std::move(substitute);
  if (const RequestPtr next = matcher_.claim_or_restore(receive, message)) deliver(next, message);
}

void Receiver::fail(const Failure& why) {
  seals_.clear();
  if (const RequestPtr receive = std::exchange(reading_, nullptr)) receive->fail(why);
  for (const auto& [offer, receive] : std::exchange(accepted_, {})) receive->fail(why);
  for (const Pull& pull : std::exchange(pulls_, {})) pull.receive->fail(why);
  matcher_.seal(state_.peer, kEveryContext, why);
  // Messages that arrived whole can still be received.
  std::erase_if(parked_, [&](const Parked& parked) {
    const auto& [receive, message] = parked;
    const RequestPtr& substitute = message.substitute;
    if (substitute ? !substitute->failure : !message.offered) return false;
    receive->fail(why);
    return true;
  });
}

void Receiver::seal(uint64_t context, const Seal& seal) {
  // Waiting receives fail first. The messages that would have matched them are held, then dropped.
  matcher_.seal(state_.peer, context, seal.why);
  for (const Message& message : matcher_.take_all(state_.peer, context)) drop(message, seal.why);
  if (!state_.failure && seals_.add_own(context, seal.why)) sender_.post_seal(context, seal);
}

void Receiver::close_context(uint64_t context, const Seal& seal) {
  this->seal(context, seal);
  if (!state_.failure) seals_.close(context);
}

// A peer that does not handle seals would leave the group's offers unanswered for ever.
bool Receiver::can_break_group(uint64_t context) const {
  return is_subgroup(context) && (state_.peer_handles_seals || !state_.has_hello);
}

void Receiver::break_group(uint64_t context, const Failure& why) {
  // The Seal names no collective. The first that needs this channel fails, and tells all members.
  const Seal broken{why, /*breaks=*/true, /*number=*/UINT64_MAX};
  for (const uint64_t each : {messages_of(context), collectives_of(context)}) {
    if (matcher_.has_closed(each)) continue;
    seal(each, broken);
    matcher_.seal(kAnySource, each, why);
  }
}

void Receiver::drop(const Message& message, const Failure& why) {
  if (message.offered) {
    refuse(message.seq, why);
  } else if (!message.substitute) {
    return_credit(message.size);
  }
}

void Receiver::refuse(uint64_t offer, const Failure& why) {
  if (state_.failure) return;
  --offers_;
  outbox_.push({.frame = {.kind = Kind::kRefuse,
                          .dtype = static_cast<uint16_t>(why.code),
                          .payload = static_cast<uint32_t>(why.text.size()),
                          .seq = offer},
                .owned = pool::String(why.text)});
}

void Receiver::on_seal(const Frame& frame, const Failure& why) {
  const uint64_t context = frame.context();
  require(context != kEveryContext, "a seal names a context that does not exist");
  if (!seals_.add_peers(context, why)) return;
  if (is_collective(context)) matcher_.record_failure(context, frame.key, why);
  matcher_.seal(state_.peer, context, why);
  if (!(frame.flags & Frame::kBreaks)) return;
  matcher_.seal(kAnySource, context, why);
  for (const uint64_t offer : matcher_.fail_offers(state_.peer, context, why)) refuse(offer, why);
}

void Receiver::on_probe(const Frame& frame) {
  if (!seals_.own(frame.context())) matcher_.record_probe(key_of(frame));
}

}  // namespace ranklink
