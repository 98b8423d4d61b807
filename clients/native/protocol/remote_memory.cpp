#include "protocol/remote_memory.h"

#include <algorithm>

namespace ranklink {

void RemoteMemory::learn(uint64_t token, std::string_view opaque) {
  uint64_t serial;
  if (state_.failure || opaque.size() < sizeof serial) return;
  std::memcpy(&serial, opaque.data(), sizeof serial);
  // The daemons are slower than the channel, so keys can arrive after their Revoke.
  if (revoked_serials_.contains(serial)) return;
  keys_[token] = {serial, std::string(opaque.substr(sizeof serial))};
}

void RemoteMemory::on_revoke(const Frame& frame) {
  require(state_.remote(), "a key is revoked on a channel that has none");
  revoked_serials_.insert(frame.value);
  const auto known = keys_.find(frame.key);
  if (known != keys_.end() && known->second.serial == frame.value) keys_.erase(known);
  const Frame answer{.kind = Kind::kRevoked, .key = frame.key, .value = frame.value};
  const auto last_user =
      std::find_if(transfers_.rbegin(), transfers_.rend(), [&](const Transfer& transfer) {
        return transfer.request->op != Op::kRecv && transfer.request->key == frame.key;
      });
  if (last_user == transfers_.rend()) return outbox_.push_ahead({.frame = answer});
  last_user->revoked.push_back(answer);
}

bool RemoteMemory::start_put_or_get(const RequestPtr& request) {
  if (keys_.empty() || !state_.nic_reaches(request->buffer())) return false;
  const auto known = keys_.find(request->key);
  if (known == keys_.end() ||
      !state_.remote()->start(request->direction(), known->second.keys, request->extents())) {
    return false;
  }
  request->started = true;
  transfers_.push_back({request});
  ++puts_and_gets_;
  return true;
}

bool RemoteMemory::start_receive(const RequestPtr& receive, uint64_t offer, std::string_view keys) {
  if (!state_.nic_reaches(receive->buffer())) return false;
  auto staging = receive->reduction.kernel ? reduce_buffers_.take(receive->size()) : nullptr;
  const auto extents =
      staging ? std::span<const Extent>(&staging->extent(), 1) : receive->extents();
  if (!state_.remote()->start(Direction::kGet, keys, extents)) return false;
  transfers_.push_back({receive, offer, {}, std::move(staging)});
  return true;
}

void RemoteMemory::finish(Transfer& transfer, bool is_copied) {
  for (const Frame& frame : transfer.revoked) outbox_.push_ahead({.frame = frame});
  puts_and_gets_ -= transfer.request->op != Op::kRecv;
  if (!transfer.staging) return;
  if (is_copied) transfer.request->sink_at(0).take(transfer.staging->extent().local);
  reduce_buffers_.give_back(std::move(transfer.staging));
}

void RemoteMemory::fail(const Failure& why) {
  keys_.clear();
  if (RemoteAccess* remote = state_.remote()) remote->abort();
  puts_and_gets_ = 0;
  reduce_buffers_.clear();
  for (const Transfer& transfer : std::exchange(transfers_, {})) transfer.request->fail(why);
}

}  // namespace ranklink
