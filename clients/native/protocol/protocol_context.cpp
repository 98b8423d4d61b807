// Ending one group's traffic on a lane, while the other groups' goes on.
//
// An end sends nothing new in a context after its own Seal or the peer's. From its own Seal on, an
// end drops the context's messages: it gives back their credit, and refuses offers. So a context
// needs to be remembered only until it is closed here and the peer's Seal has come.
#include "protocol/protocol.h"

namespace ranklink {

void Protocol::seal(uint64_t context, const Seal& seal) {
  // Receives that are waiting fail first. What would have matched them is then held, and dropped.
  matcher_->seal(peer_, context, seal.why);
  for (const Message& message : matcher_->take_all(peer_, context)) drop(message, seal.why);
  if (failure_) return;
  Ending& ending = endings_[context];
  if (ending.mine) return;
  ending.mine = seal.why;
  const RequestPtr request = make_request(Op::kSeal, peer_);
  request->context = context;
  request->key = seal.number;
  request->detail = seal.breaks;
  request->dtype = static_cast<uint16_t>(seal.why.code);
  request->text = seal.why.text;
  queued_.push_back(request);
}

void Protocol::close_context(uint64_t context, const Seal& seal) {
  this->seal(context, seal);
  if (failure_) return;
  const auto ending = endings_.find(context);
  ending->second.is_closed = true;
  if (ending->second.theirs) endings_.erase(ending);
}

// An older peer would not answer the offers of the group, and its sends would never end.
bool Protocol::can_break_group(uint64_t context) const {
  return is_subgroup(context) && (peer_handles_seals_ || !greeted_);
}

void Protocol::break_group(uint64_t context, const Failure& why) {
  // The Seal names no collective: one that needs this lane fails, and then tells all the members.
  const Seal broken{why, /*breaks=*/true, /*number=*/UINT64_MAX};
  for (const uint64_t each : {messages_of(context), collectives_of(context)}) {
    if (matcher_->has_closed(each)) continue;
    seal(each, broken);
    matcher_->seal(kAnySource, each, why);
  }
}

const Failure* Protocol::own_seal(uint64_t context) const {
  const auto ending = endings_.find(context);
  return ending != endings_.end() && ending->second.mine ? &*ending->second.mine : nullptr;
}

const Failure* Protocol::any_seal(uint64_t context) const {
  const auto found = endings_.find(context);
  if (found == endings_.end()) return nullptr;
  const auto& why = found->second.mine ? found->second.mine : found->second.theirs;
  return why ? &*why : nullptr;
}

void Protocol::drop(const Message& message, const Failure& why) {
  if (message.offered) {
    refuse(message.seq, why);
  } else if (!message.substitute) {
    refund(message.size);
  }
}

void Protocol::refuse(uint64_t offer, const Failure& why) {
  if (failure_) return;
  --offers_in_;
  outbox_.push({.frame = {.kind = Kind::kRefuse,
                          .dtype = static_cast<uint16_t>(why.code),
                          .payload = static_cast<uint32_t>(why.text.size()),
                          .seq = offer},
                .owned = pool::String(why.text)});
}

Failure Protocol::reason_in_frame() const {
  require(in_.frame.dtype <= static_cast<uint32_t>(kLastCode), "a frame has an unknown reason");
  return {static_cast<Code>(in_.frame.dtype), std::string(in_.text)};
}

void Protocol::end_refuse() {
  const Failure why = reason_in_frame();
  take_offered()->fail(why);
}

void Protocol::end_seal() {
  const Failure why = reason_in_frame();
  const uint64_t context = in_.frame.context();
  require(context != kEveryContext, "a seal names a context that does not exist");
  Ending& ending = endings_[context];
  if (ending.is_closed) {
    endings_.erase(context);
    return;
  }
  ending.theirs = why;
  if (is_collective(context)) matcher_->record_failure(context, in_.frame.key, why);
  matcher_->seal(peer_, context, why);
  if (!(in_.frame.flags & Frame::kBreaks)) return;
  matcher_->seal(kAnySource, context, why);
  for (const uint64_t offer : matcher_->fail_offers(peer_, context, why)) refuse(offer, why);
}

void Protocol::end_probe() {
  const Frame& frame = in_.frame;
  if (!own_seal(frame.context())) matcher_->record_probe({frame.context(), frame.key, frame.value});
}

}  // namespace ranklink
