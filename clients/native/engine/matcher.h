#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "engine/request.h"

namespace ranklink {

// A message as the receiver knows it before its receive is found.
struct Message {
  int source;
  uint16_t dtype;
  uint64_t size;
  bool offered = false;  // Its bytes are still with the sender, at `address`.
  uint64_t seq = 0;
  uint64_t address = 0;
  pool::String bytes;  // Its payload or, for an offer, a NIC's keys to it.
};

// Pairs receives with messages, in order for each source, context and tag. It may be called with
// a channel's lock held, and never calls a channel.
class Matcher {
 public:
  struct Key {
    uint64_t context;
    uint64_t tag;
    uint64_t detail;
    auto operator<=>(const Key&) const = default;
  };
  static constexpr uint64_t kEveryContext = UINT64_MAX;

  // Returns the message that the receive must take, if one is held. Otherwise the receive waits
  // here, or fails if its source is sealed.
  std::optional<Message> post(const RequestPtr& receive);
  // Fails a receive if it is still waiting, and says whether it was.
  bool withdraw(const RequestPtr& receive, const Failure& why);

  // Takes the first receive that waits for this source.
  RequestPtr claim(Key key, int source);
  // The same, but if there is none the message is moved here.
  RequestPtr claim_or_hold(Key key, Message& message);

  // No more will come from `source`, which may be kAnySource. What is held can still be received.
  void seal(int source, uint64_t context, const Failure& why);
  void discard(int source);

  // What peers have said of a group's collectives: that those from `number` on have failed, and
  // which one the previous rank is stalled in. Each is looked up only by one that is stalled.
  void note_failure(uint64_t context, uint64_t number, const Failure& why);
  std::optional<Failure> failure_up_to(uint64_t context, uint64_t number);
  void note_probe(Key probe);
  std::optional<Key> probe(uint64_t context);

 private:
  struct Bucket {
    pool::List<RequestPtr> receives;
    pool::List<Message> messages;
    bool empty() const { return receives.empty() && messages.empty(); }
  };
  using Buckets = pool::Map<Key, Bucket>;

  RequestPtr claim_locked(Key key, int source);
  void prune(Buckets::iterator bucket);
  void prune_all();

  std::mutex mutex_;
  Buckets buckets_;
  std::map<std::pair<int, uint64_t>, Failure> seals_;
  std::unordered_map<uint64_t, std::pair<uint64_t, Failure>> failures_;
  std::unordered_map<uint64_t, Key> probes_;
};

}  // namespace ranklink
