#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "protocol/context.h"
#include "protocol/request.h"

namespace ranklink {

// A message that has arrived, and has yet to be given to a receive.
struct Message {
  int source;
  uint16_t dtype;
  uint64_t size;
  bool offered = false;  // A rendezvous: the bytes are still with the sender, at `address`.
  uint64_t seq = 0;
  uint64_t address = 0;
  pool::String bytes;  // Its payload or, for an offer, a NIC's keys to it.
  // If set, this receive has the message's bytes, is still reading them, or has failed to.
  RequestPtr substitute;
  uint8_t flags = 0;  // Those of its frame.
};

// Pairs receives with messages, in order for each source, context and tag. No call scans receives
// or messages that it does not affect. It never calls a channel, so a channel's lock may be held.
class Matcher {
 public:
  struct Key {
    uint64_t context;
    uint64_t tag;
    uint64_t detail;
    auto operator<=>(const Key&) const = default;
  };

  // Returns the message that the receive must take, if one is held. Otherwise the receive waits
  // here, or fails if its source is sealed.
  std::optional<Message> post(const RequestPtr& receive);
  // Fails a receive if it is still waiting, and says whether it was.
  bool withdraw(const RequestPtr& receive, const Failure& why);

  // Removes and returns the oldest receive that matches, if there is one.
  RequestPtr claim(Key key, int source);
  // The same, but with no such receive the matcher holds the message.
  RequestPtr claim_or_hold(Key key, Message& message);
  // The same for the message that `cancelled` had matched, which keeps its position in the order.
  RequestPtr claim_or_restore(const Request& cancelled, Message& message);

  // No more messages will come from `source`, which may be kAnySource. Those that are held can
  // still be received.
  void seal(int source, uint64_t context, const Failure& why);
  std::optional<Failure> seal_of(int source, uint64_t context);
  // It rises with each seal, so that a caller need seldom ask.
  uint64_t seal_count() const { return seal_count_.load(std::memory_order_acquire); }
  // Undoes a seal of every context, since `source` has a new channel.
  void unseal(int source);
  // Removes and returns the messages held from `source`.
  std::vector<Message> take_all(int source, uint64_t context);
  // The receives that match the held offers will fail. Returns the offers' sequence numbers.
  std::vector<uint64_t> fail_offers(int source, uint64_t context, const Failure& why);

  // A subgroup's context counts as closed until it is opened. `sources` are the other members: once
  // all are sealed, so is kAnySource.
  void open(uint64_t context, std::vector<int> sources);
  bool has_closed(uint64_t context);
  // For a subgroup: fails the receives that are waiting, and all later ones. For the job's first
  // group: fails only those from any source.
  void close(uint64_t context, const Failure& why);
  // Frees all that is known of a context that has ended on every default channel.
  void forget(uint64_t context);

  // Peers' Seals say that a group's collectives have failed from `number` on, and a Probe says
  // which collective the previous rank is stalled in. Only a stalled collective looks these up.
  void record_failure(uint64_t context, uint64_t number, const Failure& why);
  std::optional<Failure> failure_up_to(uint64_t context, uint64_t number);
  void record_probe(Key probe);
  std::optional<Key> probe(uint64_t context);

 private:
  // Sorted so that the entries of a source, and of a source in a context, lie together.
  struct SortKey {
    int source;
    Key key;
    uint64_t order = 0;
    auto operator<=>(const SortKey&) const = default;
  };
  using Receives = pool::Map<SortKey, RequestPtr>;
  using Queues = pool::Map<SortKey, pool::Map<uint64_t, Message>>;  // Each by order of arrival.

  struct Context {
    std::map<int, Failure> seals;
    std::optional<std::vector<int>> sources;
    size_t sealed_sources = 0;  // How many leading `sources` are known to be sealed.
    std::optional<std::pair<uint64_t, Failure>> failure;
    std::optional<Key> probe;
  };

  Receives::iterator first_receive(Key key, int source);
  RequestPtr claim_locked(Key key, int source, uint64_t arrival);
  void hold(Key key, Message& message, uint64_t arrival);
  Queues::iterator oldest_queue(Key key);
  void index(Queues::iterator queue);
  void unindex(Queues::iterator queue);
  bool is_closed(uint64_t context) const;
  const Failure* find_seal(int source, uint64_t context) const;
  void fail_receives(int source, uint64_t context, const Failure& why);
  void seal_any_if_alone(uint64_t context, Context& state);

  std::mutex mutex_;
  uint64_t last_order_ = 0;  // Counts receives and messages.
  Receives receives_;
  Queues queues_;
  // Each queue by its key and its first message's arrival. Only receives from any source need this
  // index, so it is built when the first is posted.
  pool::Map<std::pair<Key, uint64_t>, Queues::iterator> heads_;
  bool serves_any_source_ = false;
  std::atomic<uint64_t> seal_count_ = 0;
  std::map<int, Failure> seals_;  // For every context.
  std::map<uint64_t, Context> contexts_;
};

}  // namespace ranklink
