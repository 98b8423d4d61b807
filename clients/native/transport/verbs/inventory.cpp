// The NICs of this host, for the daemon.
#include <algorithm>
#include <bit>

#include "base/poller.h"
#include "transport/verbs/device.h"
#include "transport/verbs/verbs.h"

namespace ranklink {
namespace {

// Returns the value whose index is that of the bit set in `code`.
int decode(unsigned code, std::initializer_list<int> values) {
  const size_t bit = std::countr_zero(code);
  return bit < values.size() ? values.begin()[bit] : 0;
}

int megabits(const ibv_port_attr& port) {
  return decode(port.active_width, {1, 4, 8, 12, 2}) *
         decode(port.active_speed, {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000});
}

const char* state_name(ibv_port_state state) {
  switch (state) {
    case IBV_PORT_ACTIVE:
    case IBV_PORT_ACTIVE_DEFER:
      return "active";
    case IBV_PORT_INIT:
      return "initializing";
    case IBV_PORT_ARMED:
      return "armed";
    default:
      return "down";
  }
}

Gid describe(const ibv_gid_entry& entry) {
  const char* type = entry.gid_type == IBV_GID_TYPE_ROCE_V2   ? "roce_v2"
                     : entry.gid_type == IBV_GID_TYPE_ROCE_V1 ? "roce_v1"
                                                              : "infiniband";
  return {int(entry.gid_index), std::bit_cast<GidBytes>(entry.gid.raw), type, entry.ndev_ifindex};
}

// Skips a device that cannot be opened. If none can be, it throws the last failure.
std::vector<std::shared_ptr<Device>> open_all() {
  std::vector<std::shared_ptr<Device>> devices;
  std::exception_ptr failure;
  for (const std::string& name : Device::names()) {
    try {
      devices.push_back(Device::open(name));
    } catch (const Failure&) {
      failure = std::current_exception();
    }
  }
  if (devices.empty() && failure) std::rethrow_exception(failure);
  return devices;
}

class AsyncEvents final : public PortEvents {
 public:
  AsyncEvents() {
    for (const auto& device : devices_) {
      make_nonblocking(device->context()->async_fd);
      poller_.watch(device->context()->async_fd, 0, EPOLLIN);
    }
  }

  int fd() const override { return poller_.fd(); }

  void clear() override {
    std::erase_if(devices_, [&](const auto& device) {
      ibv_async_event event;
      while (verbs().ibv_get_async_event(device->context(), &event) == 0) {
        verbs().ibv_ack_async_event(&event);
      }
      // A device that has been removed stays readable for ever.
      if (errno == EAGAIN) return false;
      poller_.watch(device->context()->async_fd, EPOLLIN, 0);
      return true;
    });
  }

 private:
  std::vector<std::shared_ptr<Device>> devices_ = open_all();
  Poller poller_;
};

}  // namespace

std::vector<Port> list_ports() {
  std::vector<Port> ports;
  for (const auto& device : open_all()) {
    const auto table = device->gids();
    for (int number = 1; number <= device->attributes().phys_port_cnt; ++number) {
      const ibv_port_attr port = device->port(number);
      ports.push_back({device->name(), device->context()->device->ibdev_path, number,
                       state_name(port.state), port.link_layer == IBV_LINK_LAYER_ETHERNET,
                       mtu_bytes(port.active_mtu), megabits(port), port.lid, port.sm_lid});
      for (const ibv_gid_entry& entry : table) {
        if (int(entry.port_num) == number) ports.back().gids.push_back(describe(entry));
      }
    }
  }
  return ports;
}

std::unique_ptr<PortEvents> watch_ports() { return std::make_unique<AsyncEvents>(); }

}  // namespace ranklink
