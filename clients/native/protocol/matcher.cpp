#include "protocol/matcher.h"

namespace ranklink {
namespace {

Matcher::Key key_of(const Request& receive) {
  return {receive.context, receive.key, receive.detail};
}

// Calls `visit` with each entry of a source in a context. `visit` may erase that entry.
template <class Map, class Visit>
void for_each_from(Map& map, int source, uint64_t context, Visit visit) {
  const bool is_every = context == kEveryContext;
  auto next = map.lower_bound({source, {is_every ? 0 : context}});
  while (next != map.end() && next->first.source == source &&
         (is_every || next->first.key.context == context)) {
    visit(next++);
  }
}

}  // namespace

std::optional<Message> Matcher::post(const RequestPtr& receive) {
  std::lock_guard lock(mutex_);
  const Key key = key_of(*receive);
  const auto queue =
      receive->peer == kAnySource ? oldest_queue(key) : queues_.find({receive->peer, key});
  if (queue != queues_.end()) {
    unindex(queue);
    auto& messages = queue->second;
    receive->peer = queue->first.source;
    receive->order = messages.begin()->first;
    std::optional<Message> message = std::move(messages.begin()->second);
    messages.erase(messages.begin());
    messages.empty() ? void(queues_.erase(queue)) : index(queue);
    return message;
  }
  if (is_closed(key.context)) {
    receive->fail(group_is_closed());
  } else if (const Failure* seal = find_seal(receive->peer, key.context)) {
    receive->fail(*seal);
  } else {
    receive->order = ++last_order_;
    receives_.emplace_hint(receives_.end(), SortKey{receive->peer, key, receive->order}, receive);
  }
  return std::nullopt;
}

bool Matcher::withdraw(const RequestPtr& receive, const Failure& why) {
  std::lock_guard lock(mutex_);
  if (receives_.erase({receive->peer, key_of(*receive), receive->order}) == 0) return false;
  receive->fail(why);
  return true;
}

Matcher::Receives::iterator Matcher::first_receive(Key key, int source) {
  const auto found = receives_.lower_bound({source, key});
  const bool fits =
      found != receives_.end() && found->first.source == source && found->first.key == key;
  return fits ? found : receives_.end();
}

RequestPtr Matcher::claim_locked(Key key, int source, uint64_t arrival) {
  auto first = first_receive(key, source);
  if (serves_any_source_) {
    const auto any = first_receive(key, kAnySource), none = receives_.end();
    if (first == none || (any != none && any->first.order < first->first.order)) first = any;
  }
  if (first == receives_.end()) return nullptr;
  RequestPtr receive = std::move(first->second);
  receives_.erase(first);
  receive->peer = source;
  receive->order = arrival;
  return receive;
}

RequestPtr Matcher::claim(Key key, int source) {
  std::lock_guard lock(mutex_);
  return claim_locked(key, source, ++last_order_);
}

RequestPtr Matcher::claim_or_hold(Key key, Message& message) {
  std::lock_guard lock(mutex_);
  RequestPtr receive = claim_locked(key, message.source, ++last_order_);
  if (!receive) hold(key, message, last_order_);
  return receive;
}

RequestPtr Matcher::claim_or_restore(const Request& cancelled, Message& message) {
  std::lock_guard lock(mutex_);
  const Key key = key_of(cancelled);
  RequestPtr receive = claim_locked(key, message.source, cancelled.order);
  if (!receive && !is_closed(key.context)) hold(key, message, cancelled.order);
  return receive;
}

void Matcher::hold(Key key, Message& message, uint64_t arrival) {
  const auto [queue, is_new] = queues_.try_emplace({message.source, key});
  auto& messages = queue->second;
  const bool is_first = is_new || arrival < messages.begin()->first;
  if (is_first && !is_new) unindex(queue);
  messages.emplace_hint(messages.end(), arrival, std::move(message));
  if (is_first) index(queue);
}

Matcher::Queues::iterator Matcher::oldest_queue(Key key) {
  if (!std::exchange(serves_any_source_, true)) {
    for (auto queue = queues_.begin(); queue != queues_.end(); ++queue) index(queue);
  }
  const auto head = heads_.lower_bound({key, 0});
  return head != heads_.end() && head->first.first == key ? head->second : queues_.end();
}

void Matcher::index(Queues::iterator queue) {
  if (serves_any_source_) heads_[{queue->first.key, queue->second.begin()->first}] = queue;
}

void Matcher::unindex(Queues::iterator queue) {
  if (serves_any_source_) heads_.erase({queue->first.key, queue->second.begin()->first});
}

const Failure* Matcher::find_seal(int source, uint64_t context) const {
  if (const auto state = contexts_.find(context); state != contexts_.end()) {
    const auto& seals = state->second.seals;
    if (const auto seal = seals.find(source); seal != seals.end()) return &seal->second;
  }
  const auto seal = seals_.find(source);
  return seal == seals_.end() ? nullptr : &seal->second;
}

void Matcher::fail_receives(int source, uint64_t context, const Failure& why) {
  for_each_from(receives_, source, context, [&](auto receive) {
    receive->second->fail(why);
    receives_.erase(receive);
  });
}

void Matcher::seal(int source, uint64_t context, const Failure& why) {
  std::lock_guard lock(mutex_);
  seal_count_.fetch_add(1, std::memory_order_release);
  fail_receives(source, context, why);
  if (context == kEveryContext) {
    seals_.try_emplace(source, why);
    for (auto& [each, state] : contexts_) seal_any_if_alone(each, state);
  } else {
    Context& state = contexts_[context];
    state.seals.try_emplace(source, why);
    seal_any_if_alone(context, state);
  }
}

std::optional<Failure> Matcher::seal_of(int source, uint64_t context) {
  std::lock_guard lock(mutex_);
  const Failure* seal = find_seal(source, context);
  return seal ? std::optional(*seal) : std::nullopt;
}

void Matcher::unseal(int source) {
  std::lock_guard lock(mutex_);
  seals_.erase(source);
}

// Once all the other members are sealed, fails receives from any source. If no member has sealed
// this context itself, then all have left the job, and Python gives the reason.
void Matcher::seal_any_if_alone(uint64_t context, Context& state) {
  if (!state.sources || state.seals.empty()) return;
  for (size_t& sealed = state.sealed_sources; sealed < state.sources->size(); ++sealed) {
    if (!find_seal((*state.sources)[sealed], context)) return;
  }
  const auto any = state.seals.try_emplace(kAnySource, state.seals.begin()->second).first;
  fail_receives(kAnySource, context, any->second);
}

std::vector<Message> Matcher::take_all(int source, uint64_t context) {
  std::lock_guard lock(mutex_);
  std::vector<Message> taken;
  for_each_from(queues_, source, context, [&](auto queue) {
    unindex(queue);
    for (auto& [arrival, message] : queue->second) taken.push_back(std::move(message));
    queues_.erase(queue);
  });
  return taken;
}

// The offers stay in their queues, or a receive would get a later message instead.
std::vector<uint64_t> Matcher::fail_offers(int source, uint64_t context, const Failure& why) {
  const RequestPtr failed = make_request(Op::kRecv, source);
  failed->fail(why);
  std::lock_guard lock(mutex_);
  std::vector<uint64_t> numbers;
  for_each_from(queues_, source, context, [&](auto queue) {
    for (auto& [arrival, message] : queue->second) {
      if (!std::exchange(message.offered, false)) continue;
      message.substitute = failed;
      numbers.push_back(message.seq);
    }
  });
  return numbers;
}

void Matcher::open(uint64_t context, std::vector<int> sources) {
  std::lock_guard lock(mutex_);
  Context& state = contexts_[context];
  state.sources = std::move(sources);
  seal_any_if_alone(context, state);
}

bool Matcher::is_closed(uint64_t context) const {
  if (!is_subgroup(context)) return false;
  const auto found = contexts_.find(context);
  return found == contexts_.end() || !found->second.sources;
}

bool Matcher::has_closed(uint64_t context) {
  std::lock_guard lock(mutex_);
  return is_closed(context);
}

void Matcher::close(uint64_t context, const Failure& why) {
  std::lock_guard lock(mutex_);
  if (!is_subgroup(context)) return fail_receives(kAnySource, context, why);
  if (is_closed(context)) return;
  auto& sources = contexts_.at(context).sources;
  for (const int source : *sources) fail_receives(source, context, why);
  fail_receives(kAnySource, context, why);
  sources.reset();
}

void Matcher::forget(uint64_t context) {
  std::lock_guard lock(mutex_);
  contexts_.erase(context);
}

void Matcher::record_failure(uint64_t context, uint64_t number, const Failure& why) {
  std::lock_guard lock(mutex_);
  auto& earliest = contexts_[context].failure;
  if (!earliest || number < earliest->first) earliest = {number, why};
}

std::optional<Failure> Matcher::failure_up_to(uint64_t context, uint64_t number) {
  std::lock_guard lock(mutex_);
  const auto found = contexts_.find(context);
  if (found == contexts_.end()) return std::nullopt;
  const auto& earliest = found->second.failure;
  return earliest && earliest->first <= number ? std::optional(earliest->second) : std::nullopt;
}

void Matcher::record_probe(Key probe) {
  std::lock_guard lock(mutex_);
  contexts_[probe.context].probe = probe;
}

std::optional<Matcher::Key> Matcher::probe(uint64_t context) {
  std::lock_guard lock(mutex_);
  const auto found = contexts_.find(context);
  return found == contexts_.end() ? std::nullopt : found->second.probe;
}

}  // namespace ranklink
