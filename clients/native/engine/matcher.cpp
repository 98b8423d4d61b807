#include "engine/matcher.h"

#include <algorithm>

namespace ranklink {
namespace {

Matcher::Key key_of(const Request& receive) {
  return {receive.context, receive.key, receive.detail};
}

bool accepts(const Request& receive, int source) {
  return receive.peer == source || receive.peer == kAnySource;
}

}  // namespace

void Matcher::prune(Buckets::iterator bucket) {
  if (bucket->second.empty()) buckets_.erase(bucket);
}

void Matcher::prune_all() {
  std::erase_if(buckets_, [](const auto& entry) { return entry.second.empty(); });
}

std::optional<Message> Matcher::post(const RequestPtr& receive) {
  std::lock_guard lock(mutex_);
  const auto bucket = buckets_.try_emplace(key_of(*receive)).first;
  auto& messages = bucket->second.messages;
  const auto held = std::ranges::find_if(
      messages, [&](const Message& message) { return accepts(*receive, message.source); });
  if (held != messages.end()) {
    Message message = std::move(*held);
    messages.erase(held);
    prune(bucket);
    receive->peer = message.source;
    return message;
  }
  for (const uint64_t context : {receive->context, kEveryContext}) {
    if (const auto seal = seals_.find({receive->peer, context}); seal != seals_.end()) {
      prune(bucket);
      receive->fail(seal->second);
      return std::nullopt;
    }
  }
  bucket->second.receives.push_back(receive);
  return std::nullopt;
}

bool Matcher::withdraw(const RequestPtr& receive, const Failure& why) {
  std::lock_guard lock(mutex_);
  const auto bucket = buckets_.find(key_of(*receive));
  if (bucket == buckets_.end() || bucket->second.receives.remove(receive) == 0) return false;
  prune(bucket);
  receive->fail(why);
  return true;
}

RequestPtr Matcher::claim_locked(Key key, int source) {
  const auto bucket = buckets_.find(key);
  if (bucket == buckets_.end()) return nullptr;
  auto& receives = bucket->second.receives;
  const auto waiting = std::ranges::find_if(
      receives, [&](const RequestPtr& receive) { return accepts(*receive, source); });
  if (waiting == receives.end()) return nullptr;
  RequestPtr receive = std::move(*waiting);
  receives.erase(waiting);
  prune(bucket);
  receive->peer = source;
  return receive;
}

RequestPtr Matcher::claim(Key key, int source) {
  std::lock_guard lock(mutex_);
  return claim_locked(key, source);
}

RequestPtr Matcher::claim_or_hold(Key key, Message& message) {
  std::lock_guard lock(mutex_);
  RequestPtr receive = claim_locked(key, message.source);
  if (!receive) buckets_[key].messages.push_back(std::move(message));
  return receive;
}

void Matcher::seal(int source, uint64_t context, const Failure& why) {
  std::lock_guard lock(mutex_);
  seals_.try_emplace({source, context}, why);
  for (auto& [key, bucket] : buckets_) {
    if (context != kEveryContext && context != key.context) continue;
    bucket.receives.remove_if([&](const RequestPtr& receive) {
      if (receive->peer != source) return false;
      receive->fail(why);
      return true;
    });
  }
  prune_all();
}

void Matcher::note_failure(uint64_t context, uint64_t number, const Failure& why) {
  std::lock_guard lock(mutex_);
  auto& earliest = failures_.try_emplace(context, number, why).first->second;
  if (number < earliest.first) earliest = {number, why};
}

std::optional<Failure> Matcher::failure_up_to(uint64_t context, uint64_t number) {
  std::lock_guard lock(mutex_);
  const auto found = failures_.find(context);
  if (found == failures_.end() || found->second.first > number) return std::nullopt;
  return found->second.second;
}

void Matcher::note_probe(Key probe) {
  std::lock_guard lock(mutex_);
  probes_[probe.context] = probe;
}

std::optional<Matcher::Key> Matcher::probe(uint64_t context) {
  std::lock_guard lock(mutex_);
  const auto found = probes_.find(context);
  return found == probes_.end() ? std::nullopt : std::optional(found->second);
}

void Matcher::discard(int source) {
  std::lock_guard lock(mutex_);
  for (auto& [key, bucket] : buckets_) {
    bucket.messages.remove_if([&](const Message& message) { return message.source == source; });
  }
  prune_all();
}

}  // namespace ranklink
