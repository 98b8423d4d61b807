// A channel's beginning and end, and its regions.
#include "engine/protocol.h"

#include <algorithm>

namespace ranklink {

void Protocol::connect(Transport& transport) {
  transport_ = &transport;
  outbox_.push(
      {.frame = {.kind = Kind::kHello, .arg = kFramingVersion, .key = kMagic, .value = 1}});
  if (failure_) return say_goodbye();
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
    slot_waits_.push_back(std::move(request));
  } else {
    queued_.push_back(std::move(request));
  }
}

bool Protocol::withdraw(const RequestPtr& request, const Failure& why) {
  if (request->started || std::erase(queued_, request) + slot_waits_.remove(request) == 0) {
    return false;
  }
  request->fail(why);
  return true;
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
  copying_ = false;
  if (const RequestPtr request = std::exchange(in_, {}).request) request->fail(why);
  for (const auto& request : std::exchange(queued_, {})) request->fail(why);
  for (const auto& [seq, request] : std::exchange(awaited_, {})) request->fail(why);
  for (const auto& [seq, request] : std::exchange(accepted_, {})) request->fail(why);
  for (const auto& pull : std::exchange(pulls_, {})) pull.receive->fail(why);
  for (const auto& request : std::exchange(slot_waits_, {})) request->fail(why);
  matcher_->seal(peer_, Matcher::kEveryContext, why);
}

void Protocol::discard_received() {
  matcher_->discard(peer_);
  raised_ = {};
}

void Protocol::say_goodbye() {
  const pool::String text(failure_->text, 0, kMaxPayload);
  outbox_.push({.frame = {.kind = Kind::kClose,
                          .arg = static_cast<uint32_t>(failure_->code),
                          .payload = static_cast<uint32_t>(text.size())},
                .owned = text});
}

}  // namespace ranklink
