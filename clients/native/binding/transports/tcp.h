#pragma once

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "binding/transports/registry.h"
#include "transport/tcp/tcp.h"

namespace ranklink {

using WeightedSockets = std::vector<std::pair<Descriptor*, uint32_t>>;

inline std::vector<Rail> rails_of(const WeightedSockets& sockets) {
  std::vector<Rail> rails;
  for (const auto& [socket, weight] : sockets) rails.push_back({socket->take(), weight});
  return rails;
}

}  // namespace ranklink
