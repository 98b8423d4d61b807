#include "transport/verbs/verbs.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "binding/calls.h"
#include "binding/transports/registry.h"

namespace ranklink {
namespace {

using nb::literals::operator""_a;

// Python owns only this handle, so that a transport can free its paths without the GIL.
struct PathHandle {
  std::shared_ptr<RdmaPath> path;
};

void bind_inventory(nb::module_& module) {
  nb::class_<Gid>(module, "Gid")
      .def_ro("index", &Gid::index)
      .def_ro("octets", &Gid::bytes)
      .def_ro("type", &Gid::type)
      .def_ro("interface", &Gid::interface);
  nb::class_<Port>(module, "Port")
      .def_ro("device", &Port::device)
      .def_ro("sysfs", &Port::sysfs)
      .def_ro("number", &Port::number)
      .def_ro("state", &Port::state)
      .def_ro("is_ethernet", &Port::is_ethernet)
      .def_ro("mtu", &Port::mtu)
      .def_ro("megabits", &Port::megabits)
      .def_ro("lid", &Port::lid)
      .def_ro("manager_lid", &Port::manager_lid)
      .def_ro("gids", &Port::gids);
  nb::class_<PortEvents>(module, "PortEvents")
      .def("fileno", &PortEvents::fd)
      .def("clear", &PortEvents::clear);
  module.def("list_ports", &list_ports, NoGil());
  module.def("watch_ports", &watch_ports, NoGil());
}

void bind_path(nb::module_& module) {
  nb::class_<QueueAddress>(module, "QueueAddress")
      .def(nb::init<GidBytes, int, int, std::vector<uint32_t>, uint32_t, int, bool>(), "gid"_a,
           "lid"_a, "mtu"_a, "numbers"_a, "first_packet"_a, "reads"_a, "needs_grh"_a = false)
      .def_ro("gid", &QueueAddress::gid)
      .def_ro("lid", &QueueAddress::lid)
      .def_ro("mtu", &QueueAddress::mtu)
      .def_ro("numbers", &QueueAddress::numbers)
      .def_ro("first_packet", &QueueAddress::first_packet)
      .def_ro("reads", &QueueAddress::reads)
      .def_ro("needs_grh", &QueueAddress::needs_grh);
  nb::class_<PathSettings>(module, "PathSettings")
      .def(nb::init<std::string, int, int, int, int, int, int, int, int, bool, std::string>(),
           "device"_a, "port"_a, "gid_index"_a, "queue_pairs"_a, "traffic_class"_a,
           "service_level"_a, "timeout"_a, "retry_count"_a, "partition_key"_a = 0,
           "relaxed_ordering"_a = false, "peer_node"_a = "");
  nb::class_<ReachabilityCheck>(module, "ReachabilityCheck")
      .def("address", &ReachabilityCheck::address)
      .def("run", &ReachabilityCheck::run, NoGil());
  module.def("make_reachability_check", &make_reachability_check, NoGil());
  nb::class_<PathHandle>(module, "RdmaPath")
      .def(
          "__init__",
          [](PathHandle* self, const PathSettings& settings) {
            new (self) PathHandle{make_path(settings)};
          },
          NoGil())
      .def("fail", [](PathHandle& self, const std::string& reason) { self.path->fail(reason); })
      .def("address", [](PathHandle& self) { return self.path->address(); })
      .def(
          "connect", [](PathHandle& self, const QueueAddress& peer) { self.path->connect(peer); },
          NoGil());
}

TransportFactory rdma_factory(std::vector<std::pair<PathHandle*, uint32_t>> weighted,
                              Descriptor& socket) {
  std::vector<WeightedPath> paths;
  for (auto& [handle, weight] : weighted) paths.push_back({handle->path, weight});
  return TransportFactory([paths, socket = socket.take()](const ChannelInfo& channel) mutable {
    return open_rdma(
        std::move(paths), std::move(socket), /*is_leader=*/channel.rank < channel.peer,
        [report = channel.report_slowdown](uint32_t lost, std::string why) { report(why, lost); });
  });
}

const TransportBinding kVerbs([](nb::module_& module) {
  bind_inventory(module);
  bind_path(module);
  module.def("open_rdma", &rdma_factory);
});

}  // namespace
}  // namespace ranklink
