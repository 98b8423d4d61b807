// Transfers that a NIC carries out, and the keys that they need.
//
//   region    its keys go by the daemons; Revoke -> <- Revoked before they are destroyed
//   message   its keys go in the Offer, and are destroyed on Done or Accept
//
// A NIC that meets a dead key breaks the whole path, which is why a withdrawal asks first.
#include <algorithm>
#include <cstring>

#include "protocol/protocol.h"

namespace ranklink {

std::string Protocol::expose(uint64_t token) {
  const auto grant = grants_.find(token);
  if (grant == grants_.end() || !remote()) return {};
  auto exposed = exposed_.find(token);
  if (exposed == exposed_.end()) {
    const Region& region = grant->second;
    auto exposure = remote()->expose(region.data, region.size, RemoteAccess::Use::kRegion);
    exposed = exposed_.emplace(token, Exposed{++last_serial_, std::move(exposure)}).first;
  }
  const auto& [serial, exposure] = exposed->second;
  return std::string(reinterpret_cast<const char*>(&serial), sizeof serial) + exposure->keys;
}

bool Protocol::conceal(uint64_t token) {
  if (auto exposed = exposed_.extract(token)) {
    outbox_.push_ahead(
        {.frame = {.kind = Kind::kRevoke, .key = token, .value = exposed.mapped().serial}});
    revoking_.insert(std::move(exposed));
  }
  return !revoking_.contains(token);
}

void Protocol::end_revoked() {
  const auto [first, last] = revoking_.equal_range(in_.frame.key);
  const auto found = std::find_if(
      first, last, [&](const auto& entry) { return entry.second.serial == in_.frame.value; });
  require(found != last, "a key is given back that was not asked for");
  revoking_.erase(found);
}

// The daemons are slower than the channel, so keys can arrive after their revocation.
void Protocol::learn(uint64_t token, std::string_view opaque) {
  uint64_t serial;
  if (failure_ || opaque.size() < sizeof serial) return;
  std::memcpy(&serial, opaque.data(), sizeof serial);
  if (!revoked_.contains(serial))
    keys_[token] = {serial, std::string(opaque.substr(sizeof serial))};
}

void Protocol::end_revoke() {
  require(remote(), "a key is revoked on a channel that has none");
  const Frame& frame = in_.frame;
  revoked_.insert(frame.value);
  const auto known = keys_.find(frame.key);
  if (known != keys_.end() && known->second.serial == frame.value) keys_.erase(known);
  // It is given back once everything that is in flight now has landed.
  const Frame answer{.kind = Kind::kRevoked, .key = frame.key, .value = frame.value};
  const auto last_user =
      std::find_if(flights_.rbegin(), flights_.rend(), [&](const Flight& flight) {
        return flight.request->op != Op::kRecv && flight.request->key == frame.key;
      });
  if (last_user == flights_.rend()) return outbox_.push_ahead({.frame = answer});
  last_user->then.push_back(answer);
}

// Empty if the NIC cannot take the buffer. The message then goes as frames.
std::string Protocol::expose_message(const Request& send) {
  try {
    auto exposure =
        remote()->expose(send.whole.local, send.whole.length, RemoteAccess::Use::kMessage);
    return (offered_[send.seq] = std::move(exposure))->keys;
  } catch (const Failure&) {
    return {};
  }
}

bool Protocol::start_flight(const RequestPtr& request) {
  const auto known = keys_.find(request->key);
  const Direction direction = request->op == Op::kPut ? Direction::kPut : Direction::kGet;
  if (known == keys_.end() || !remote()->start(direction, known->second.keys, request->extents())) {
    return false;
  }
  request->started = true;
  flights_.push_back({request});
  ++one_sided_flights_;
  return true;
}

bool Protocol::start_fetch(const RequestPtr& receive, const Message& message) {
  std::unique_ptr<Staging> staging;
  if (receive->reduction.kernel) {
    staging.reset(new Staging{std::make_unique_for_overwrite<std::byte[]>(message.size)});
    staging->extent = {staging->bytes.get(), 0, message.size};
  }
  const auto extents = staging ? std::span<const Extent>(&staging->extent, 1) : receive->extents();
  if (!remote()->start(Direction::kGet, message.bytes, extents)) return false;
  flights_.push_back({receive, message.seq, {}, std::move(staging)});
  return true;
}

bool Protocol::land_flights() {
  const size_t before = flights_.size();
  for (size_t returned = 0; const auto outcome = remote()->collect(); flights_.pop_front()) {
    const auto& [request, offer, then, staging] = flights_.front();
    const bool is_copied = outcome == Outcome::kCopied;
    for (const Frame& frame : then) outbox_.push_ahead({.frame = frame});
    one_sided_flights_ -= request->op != Op::kRecv;
    if (request->op == Op::kRecv) {
      if (is_copied && staging)
        request->sink_at(0).take(staging->bytes.get(), staging->extent.length);
      is_copied ? finish_fetch(request, offer) : accept(request, offer);
    } else if (!is_copied) {
      queued_.insert(queued_.begin() + returned++, request);
    } else if (request->slot == kNoSlot) {
      request->complete();
    } else {
      frame_notify(request);
    }
  }
  return flights_.size() < before;
}

void Protocol::stop_flights(const Failure& why) {
  exposed_.clear();
  revoking_.clear();
  offered_.clear();
  keys_.clear();
  if (remote()) remote()->abort();
  one_sided_flights_ = 0;
  for (const Flight& flight : std::exchange(flights_, {})) flight.request->fail(why);
}

}  // namespace ranklink
