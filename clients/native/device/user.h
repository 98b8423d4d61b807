#pragma once

#include "device/copier.h"

namespace ranklink {

// How far one channel or collective copies ahead of the wire, in each direction.
constexpr uint64_t kMaxStagedBytes = 8 << 20;

// A channel or a sequencer, as the parts of it that stage device buffers see it.
class DeviceUser : public DeviceWaiter {
 public:
  virtual Copier& copier() = 0;

  // If the work has not ended, resume() is called when it does.
  bool has_ended(DeviceWork& work) { return work.done() || work.watch(as_waiter()); }
  // The same, but it throws the work's failure.
  bool has_succeeded(DeviceWork& work) {
    if (!has_ended(work)) return false;
    if (work.failure()) throw *work.failure();
    return true;
  }

 private:
  virtual std::weak_ptr<DeviceWaiter> as_waiter() = 0;
};

}  // namespace ranklink
