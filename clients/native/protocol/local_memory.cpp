#include "protocol/local_memory.h"

#include <algorithm>

namespace ranklink {

void LocalMemory::grant(uint64_t token, const Region& region) {
  if (state_.failure) return;
  regions_.emplace(token, region);
  grant_directly(token, region);
}

void LocalMemory::on_connect() {
  for (const auto& [token, region] : regions_) grant_directly(token, region);
}

void LocalMemory::grant_directly(uint64_t token, const Region& region) {
  if (state_.direct() && !region.buffer.is_on_device()) state_.direct()->grant(token, region);
}

bool LocalMemory::revoke(uint64_t token) {
  regions_.erase(token);
  if (inbound_.left() > 0 && inbound_.frame().kind == Kind::kPut && inbound_.frame().key == token) {
    inbound_.read_into({});
    put_status_ = Status::kNoSuchRegion;
  }
  if (DirectAccess* direct = state_.direct(); direct && !direct->revoke(token)) return false;
  if (auto exposed = exposed_.extract(token)) {
    outbox_.push_ahead(
        {.frame = {.kind = Kind::kRevoke, .key = token, .value = exposed.mapped().serial}});
    revoking_.insert(std::move(exposed));
  }
  outbox_.recall(token);
  return !revoking_.contains(token) && !outbox_.borrows(token);
}

void LocalMemory::on_revoked(const Frame& frame) {
  const auto [first, last] = revoking_.equal_range(frame.key);
  const auto found = std::find_if(
      first, last, [&](const auto& entry) { return entry.second.serial == frame.value; });
  require(found != last, "a key is given back that was not asked for");
  revoking_.erase(found);
}

void LocalMemory::revoke_all() {
  if (DirectAccess* direct = state_.direct()) direct->revoke_all();
  if (RemoteAccess* remote = state_.remote()) {
    for (auto& [token, each] : exposed_) remote->revoke(std::move(each.exposure));
    for (auto& [token, each] : revoking_) remote->revoke(std::move(each.exposure));
    for (auto& [seq, exposure] : exposed_sends_) remote->revoke(std::move(exposure));
  }
  regions_.clear();
  exposed_.clear();
  revoking_.clear();
  exposed_sends_.clear();
}

std::string LocalMemory::expose(uint64_t token) {
  const auto region = regions_.find(token);
  if (region == regions_.end() || !state_.remote()) return {};
  auto exposed = exposed_.find(token);
  if (exposed == exposed_.end()) {
    // The peer waits for keys, so a region that the NIC cannot reach still has a serial number.
    const Buffer& buffer = region->second.buffer;
    auto exposure = state_.nic_reaches(buffer)
                        ? state_.remote()->expose(buffer, RemoteAccess::Use::kRegion)
                        : std::make_unique<RemoteAccess::Exposure>();
    exposed = exposed_.emplace(token, Exposed{++last_serial_, std::move(exposure)}).first;
  }
  const auto& [serial, exposure] = exposed->second;
  return std::string(reinterpret_cast<const char*>(&serial), sizeof serial) + exposure->keys;
}

std::string LocalMemory::expose(const Request& send) {
  try {
    auto exposure = state_.remote()->expose(send.buffer(), send.use);
    return (exposed_sends_[send.seq] = std::move(exposure))->keys;
  } catch (const Failure&) {
    return {};
  }
}

void LocalMemory::revoke(const Request& send) {
  if (auto sent = exposed_sends_.extract(send.seq))
    state_.remote()->revoke(std::move(sent.mapped()));
}

// The part of a region that a Put or Get names.
std::pair<Status, Buffer> LocalMemory::locate(const Frame& frame, uint64_t length) const {
  const auto region = regions_.find(frame.key);
  if (region == regions_.end()) return {Status::kNoSuchRegion, {}};
  const Buffer& buffer = region->second.buffer;
  if (!fits(frame.value, length, buffer.size)) return {Status::kOutOfRange, {}};
  return {Status::kOk, buffer.slice(frame.value, length)};
}

void LocalMemory::answer(const Frame& frame, Outbox::Entry entry) {
  require(outbox_.answers() < kMaxUnanswered, "too many puts and gets are unanswered");
  entry.answers = true;
  entry.frame.seq = frame.seq;
  outbox_.push(std::move(entry));
}

void LocalMemory::begin_put(const Frame& frame) {
  if (put_status_ != Status::kOk) return;
  const auto [status, target] = locate(frame, frame.payload);
  put_status_ = status;
  inbound_.read_into(Sink(target));
}

void LocalMemory::end_put(const Frame& frame) {
  if (frame.flags & Frame::kMore) return;
  const Status status = std::exchange(put_status_, Status::kOk);
  answer(frame, {.frame = {.kind = Kind::kDone, .arg = static_cast<uint32_t>(status)}});
  if (status == Status::kOk && (frame.flags & Frame::kNotifies)) slots_.raise(frame.arg);
}

void LocalMemory::on_get(const Frame& frame) {
  require(frame.arg <= kMaxPayload, "a get asks for too much at once");
  const auto [status, source] = locate(frame, frame.arg);
  const Frame reply{.kind = Kind::kReply,
                    .arg = static_cast<uint32_t>(status),
                    .payload = static_cast<uint32_t>(source.size)};
  answer(frame,
         {.frame = reply, .borrowed = source, .region = status == Status::kOk ? frame.key : 0});
}

}  // namespace ranklink
