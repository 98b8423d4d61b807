#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/fd.h"
#include "transport/transport.h"

namespace ranklink::ascend {

// A NIC at each end. The paths are used one after the other.
struct NicPair {
  std::string local;
  std::string remote;
  uint32_t port;
  uint32_t local_die;
  uint32_t remote_die;
  std::optional<int> physical_id;  // Of the NPU that has the local NIC, if that is known.
};

struct Settings {
  std::vector<NicPair> paths;
  // Where HIXL listens on each host.
  std::pair<std::string, uint32_t> listener;
  std::pair<std::string, uint32_t> peer_listener;
  uint8_t traffic_class;
  uint8_t service_level;
  double timeout;  // The seconds that a connection or a batch may take.
};

struct Sockets {
  Fd stream;
  Fd to_server;
  Fd to_client;
  std::vector<Fd> port_claims;  // They are closed once the listener has been.
};

// Takes why the channel has become slower, and a bit for each path that is lost.
using Report = std::function<void(std::string reason, uint32_t lost_paths)>;

std::unique_ptr<Transport> open(Settings settings, Sockets sockets, Report report);

// A closed channel's threads end in the background. This waits for them, before CANN is unloaded.
void await_closed_channels();

}  // namespace ranklink::ascend
