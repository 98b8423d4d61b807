#pragma once

#include <array>

#include "protocol/frame.h"
#include "protocol/request.h"

namespace ranklink {

// A channel's counters of notifies, and the requests that wait on them, oldest first.
class NotifySlots {
 public:
  bool try_take(int slot) {
    if (raised_[slot] == 0) return false;
    --raised_[slot];
    return true;
  }

  void wait(RequestPtr request) {
    request->order = ++last_order_;
    const std::pair key(request->slot, last_order_);
    waits_.emplace_hint(waits_.end(), key, std::move(request));
  }

  void raise(uint32_t slot) {
    require(slot < kNotifySlots, "a notify names a slot that does not exist");
    const auto oldest = waits_.lower_bound({slot, 0});
    if (oldest == waits_.end() || oldest->first.first != static_cast<int>(slot)) {
      ++raised_[slot];
      return;
    }
    oldest->second->complete();
    waits_.erase(oldest);
  }

  void withdraw(const Request& wait) { waits_.erase({wait.slot, wait.order}); }
  void discard_raised() { raised_ = {}; }
  void fail(const Failure& why) {
    for (const auto& [key, wait] : std::exchange(waits_, {})) wait->fail(why);
  }

 private:
  std::array<uint64_t, kNotifySlots> raised_ = {};
  pool::Map<std::pair<int, uint64_t>, RequestPtr> waits_;  // By slot and order.
  uint64_t last_order_ = 0;
};

}  // namespace ranklink
