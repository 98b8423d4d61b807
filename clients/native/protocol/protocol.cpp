// A channel's beginning and end, and its regions.
#include "protocol/protocol.h"

#include <algorithm>

namespace ranklink {

void Protocol::connect(Transport& transport) {
  transport_ = &transport;
  outbox_.push({.frame = {.kind = Kind::kHello,
                          .flags = is_default_ ? Frame::kRefuses : uint8_t{0},
                          .arg = kFramingVersion,
                          .key = kMagic,
                          .value = 1}});
  if (failure_) return send_close();
  if (DirectAccess* direct = transport.direct()) {
    for (const auto& [token, region] : grants_) direct->grant(token, region);
  }
}

void Protocol::post(RequestPtr request) {
  if (request->op == Op::kWait && raised_[request->slot] > 0) {
    --raised_[request->slot];
    request->complete();
  } else if (failure_) {
    request->fail(*failure_);
  } else if (request->op == Op::kWait) {
    request->order = ++last_wait_;
    const std::pair place(request->slot, last_wait_);
    slot_waits_.emplace_hint(slot_waits_.end(), place, std::move(request));
  } else if (const Failure* why = any_seal(request->context)) {
    request->fail(*why);
  } else if (is_subgroup(request->context) && !is_collective(request->context) &&
             matcher_->has_closed(request->context)) {
    // Another thread has closed the group since this send was checked.
    request->fail(group_is_closed());
  } else {
    queued_.push_back(std::move(request));
  }
}

void Protocol::grant(uint64_t token, const Region& region) {
  if (failure_) return;
  grants_.emplace(token, region);
  if (transport_ && transport_->direct()) transport_->direct()->grant(token, region);
}

bool Protocol::revoke(uint64_t token) {
  grants_.erase(token);
  if (in_.left > 0 && in_.frame.kind == Kind::kPut && in_.frame.key == token) {
    in_.sink = {};
    put_status_ = Status::kNoSuchRegion;
  }
  if (transport_ && transport_->direct() && !transport_->direct()->revoke(token)) return false;
  return conceal(token) && !outbox_.borrows(token);
}

void Protocol::fail(const Failure& why) {
  if (failure_) return;
  failure_ = why;
  // Buffers go back to their owners below, so everything that reads them stops first.
  if (transport_ && transport_->direct()) transport_->direct()->revoke_all();
  stop_flights(why);
  outbox_.abandon(why);
  grants_.clear();
  endings_.clear();
  copying_ = false;
  if (const RequestPtr request = std::exchange(in_, {}).request) request->fail(why);
  for (const auto& request : std::exchange(queued_, {})) request->fail(why);
  for (const auto& [seq, request] : std::exchange(awaited_, {})) request->fail(why);
  for (const auto& [seq, request] : std::exchange(accepted_, {})) request->fail(why);
  for (const auto& pull : std::exchange(pulls_, {})) pull.receive->fail(why);
  for (const auto& [place, wait] : std::exchange(slot_waits_, {})) wait->fail(why);
  matcher_->seal(peer_, kEveryContext, why);
}

void Protocol::discard_received() {
  has_discarded_ = true;
  matcher_->take_all(peer_, kEveryContext);
  raised_ = {};
}

void Protocol::send_close() {
  const pool::String text(failure_->text, 0, kMaxPayload);
  outbox_.push({.frame = {.kind = Kind::kClose,
                          .arg = static_cast<uint32_t>(failure_->code),
                          .payload = static_cast<uint32_t>(text.size())},
                .owned = text});
}

}  // namespace ranklink
