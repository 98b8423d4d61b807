// The memory in the peer that this rank's NIC can reach: the keys to it, and the puts, gets and
// rendezvous receives that the NIC is carrying out.
#pragma once

#include <unordered_map>

#include "protocol/channel_state.h"
#include "protocol/outbox.h"
#include "protocol/reduce_buffers.h"

namespace ranklink {

// A set of integers, stored as runs of consecutive ones.
class NumberSet {
 public:
  bool contains(uint64_t number) const {
    const auto run = runs_.lower_bound(number);
    return run != runs_.end() && run->second <= number;
  }

  void insert(uint64_t number) {
    if (contains(number)) return;
    uint64_t first = number;
    if (const auto below = runs_.extract(number - 1)) first = below.mapped();
    const auto above = runs_.lower_bound(number);
    const bool joins_above = above != runs_.end() && above->second == number + 1;
    runs_[joins_above ? above->first : number] = first;
  }

 private:
  std::map<uint64_t, uint64_t> runs_;  // Each run's first number, by its last.
};

class RemoteMemory {
 public:
  RemoteMemory(const ChannelState& state, Outbox& outbox) : state_(state), outbox_(outbox) {}

  // Takes what the peer's LocalMemory::expose() returned for a region.
  void learn(uint64_t token, std::string_view opaque);
  void on_revoke(const Frame& frame);

  // Both return false if the bytes must go as frames.
  bool start_put_or_get(const RequestPtr& request);
  bool start_receive(const RequestPtr& receive, uint64_t offer, std::string_view keys);

  // Calls `on_end(request, offer, is_copied)` for each transfer that has ended, oldest first.
  // Returns whether there were any.
  template <class OnEnd>
  bool collect(OnEnd on_end) {
    const size_t before = transfers_.size();
    for (; const auto outcome = state_.remote()->collect(); transfers_.pop_front()) {
      Transfer& transfer = transfers_.front();
      const bool is_copied = outcome == Outcome::kCopied;
      finish(transfer, is_copied);
      on_end(transfer.request, transfer.offer, is_copied);
    }
    return transfers_.size() < before;
  }
  void fail(const Failure& why);

  bool has_transfers() const { return !transfers_.empty(); }
  bool has_puts_or_gets() const { return puts_and_gets_ > 0; }

 private:
  struct Transfer {
    RequestPtr request;
    uint64_t offer = 0;          // For a receive: the sequence number of the Offer.
    std::vector<Frame> revoked;  // Revoked frames that must wait for this transfer.
    std::unique_ptr<ReduceBuffer> staging;
  };
  struct RegionKeys {
    uint64_t serial;
    std::string keys;
  };

  void finish(Transfer& transfer, bool is_copied);

  const ChannelState& state_;
  Outbox& outbox_;

  std::unordered_map<uint64_t, RegionKeys> keys_;  // By token.
  NumberSet revoked_serials_;
  pool::Deque<Transfer> transfers_;
  ReduceBuffers reduce_buffers_;
  size_t puts_and_gets_ = 0;
};

}  // namespace ranklink
