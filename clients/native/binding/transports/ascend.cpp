#include "transport/ascend/ascend.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding/calls.h"
#include "binding/transports/registry.h"
#include "transport/ascend/blocks.h"

namespace ranklink::ascend {
namespace {

using nb::literals::operator""_a;
using Listener = std::pair<std::string, uint32_t>;

TransportFactory factory(Settings settings, std::vector<Descriptor*> connections,
                         std::vector<Descriptor*> port_claims) {
  Sockets sockets{connections.at(0)->take()};
  if (connections.size() == 3) {
    sockets.to_server = connections[1]->take();
    sockets.to_client = connections[2]->take();
  }
  for (Descriptor* claim : port_claims) sockets.port_claims.push_back(claim->take());
  return TransportFactory(
      [settings, sockets = std::move(sockets)](const ChannelInfo& channel) mutable {
        if (channel.rank > channel.peer) std::swap(sockets.to_server, sockets.to_client);
        return open(std::move(settings), std::move(sockets), channel.report_slowdown);
      });
}

void bind_blocks(nb::module_& module) {
  module.def("knows_npu_block", [](uintptr_t address) {
    return find_block(reinterpret_cast<std::byte*>(address)) != nullptr;
  });
  module.def(
      "declare_npu_block",
      [](uintptr_t address, uint64_t size, int device, std::string obstacle) {
        declare_block({reinterpret_cast<std::byte*>(address), size, Location::kDevice}, device,
                      std::move(obstacle));
      },
      NoGil());
}

const TransportBinding kAscend([](nb::module_& module) {
  nb::class_<NicPair>(module, "NicPair")
      .def(nb::init<std::string, std::string, uint32_t, uint32_t, uint32_t, std::optional<int>>(),
           "local"_a, "remote"_a, "port"_a, "local_die"_a, "remote_die"_a, "physical_id"_a.none());
  nb::class_<Settings>(module, "AscendSettings")
      .def(nb::init<std::vector<NicPair>, Listener, Listener, uint8_t, uint8_t, double>(),
           "paths"_a, "listener"_a, "peer_listener"_a, "traffic_class"_a, "service_level"_a,
           "timeout"_a);
  module.def("open_ascend", &factory);
  module.def("load_cann", [] { Cann::get(); }, NoGil());
  module.def("visible_npus", [] { return Cann::get().physical_ids(); }, NoGil());
  module.def("await_ascend_channels", &await_closed_channels, NoGil());
  bind_blocks(module);
});

}  // namespace
}  // namespace ranklink::ascend
