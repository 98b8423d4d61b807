#include "transport/tcp/tcp.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "binding/transports/registry.h"

namespace ranklink {
namespace {

TransportFactory tcp_factory(std::vector<std::pair<Descriptor*, uint32_t>> weighted) {
  std::vector<Rail> rails;
  for (auto& [socket, weight] : weighted) rails.push_back({socket->take(), weight});
  return TransportFactory([rails = std::move(rails)](const ChannelInfo&) mutable {
    return open_rails(std::move(rails));
  });
}

const TransportBinding kTcp([](nb::module_& module) { module.def("open_tcp", &tcp_factory); });

}  // namespace
}  // namespace ranklink
