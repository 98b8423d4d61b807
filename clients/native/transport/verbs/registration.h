#pragma once

#include "base/buffer.h"
#include "transport/verbs/device.h"

namespace ranklink {

// Memory that a NIC may touch, until this is destroyed.
class Registration {
 public:
  Registration(std::shared_ptr<Device> device, Buffer buffer, int access);

  // A cached registration for the local side of a transfer. Null unless the buffer is part of
  // LongLivedMemory.
  static std::shared_ptr<Registration> long_lived(const std::shared_ptr<Device>& device,
                                                  Buffer buffer);

  uint32_t local_key() const { return region_->lkey; }
  uint32_t remote_key() const { return region_->rkey; }

 private:
  const std::shared_ptr<Device> device_;
  Owned<ibv_mr> region_;
};

}  // namespace ranklink
