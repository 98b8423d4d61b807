#pragma once

#include "base/failure.h"
#include "device/user.h"
#include "transport/transport.h"

namespace ranklink {

// What all parts of a Protocol read, and only the Protocol itself writes.
struct ChannelState {
  const int rank;
  const int peer;
  DeviceUser* const device;
  Transport* transport = nullptr;
  Healing* healing = nullptr;  // The transport's, which every poll needs.
  std::optional<Failure> failure;
  bool has_hello = false;
  bool peer_handles_seals = false;  // Its Hello had Frame::kRefuses.

  DirectAccess* direct() const { return transport ? transport->direct() : nullptr; }
  RemoteAccess* remote() const { return transport ? transport->remote() : nullptr; }
  bool nic_reaches(const Buffer& buffer) const {
    return remote() && (!buffer.is_on_device() || remote()->reaches_devices());
  }
};

}  // namespace ranklink
