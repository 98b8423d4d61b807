// A context keeps one group's traffic apart from the rest of a default channel's. A group's
// messages have an even context, and its collectives the next. The messages of a job's first group,
// and those of any other channel, have 0. Its later groups count as subgroups here.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "base/failure.h"

namespace ranklink {

constexpr uint64_t kEveryContext = UINT64_MAX;

constexpr uint64_t messages_of(uint64_t context) { return context & ~uint64_t{1}; }
constexpr uint64_t collectives_of(uint64_t context) { return context | 1; }
constexpr bool is_collective(uint64_t context) { return context & 1; }
constexpr bool is_subgroup(uint64_t context) { return context > 1; }

inline Failure group_is_closed() { return {Code::kStale, "the group is closed"}; }

// Ends one context on a channel, while the other contexts go on.
struct Seal {
  Failure why;
  bool breaks;          // The sender also gives up the messages that it has offered.
  uint64_t number = 0;  // Of the first collective that has failed.
};

// The contexts that either end of a channel has sealed.
//
// An end sends nothing new in a context after its own Seal or the peer's. So a context can be
// forgotten once it is closed here and the peer's Seal has arrived.
class SealedContexts {
 public:
  // Both return the reason, or null if the context is not sealed.
  const Failure* own(uint64_t context) const {
    const auto found = entries_.find(context);
    return found != entries_.end() && found->second.own ? &*found->second.own : nullptr;
  }
  const Failure* either(uint64_t context) const {
    const auto found = entries_.find(context);
    if (found == entries_.end()) return nullptr;
    const auto& why = found->second.own ? found->second.own : found->second.peers;
    return why ? &*why : nullptr;
  }

  // False if this end has sealed the context already.
  bool add_own(uint64_t context, const Failure& why) {
    auto& own = entries_[context].own;
    if (own) return false;
    own = why;
    return true;
  }
  // False if the context is closed here.
  bool add_peers(uint64_t context, const Failure& why) {
    Entry& entry = entries_[context];
    entry.peers = why;
    if (!entry.is_closed) return true;
    entries_.erase(context);
    return false;
  }
  // Call add_own() first.
  void close(uint64_t context) {
    Entry& entry = entries_.at(context);
    entry.is_closed = true;
    if (entry.peers) entries_.erase(context);
  }
  void clear() { entries_.clear(); }

 private:
  struct Entry {
    std::optional<Failure> own;
    std::optional<Failure> peers;
    bool is_closed = false;
  };

  std::map<uint64_t, Entry> entries_;
};

}  // namespace ranklink
