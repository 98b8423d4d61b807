#include "binding/transports/tcp.h"

#include "transport/tcp/healing.h"

namespace ranklink {
namespace {

TransportFactory tcp_factory(const WeightedSockets& sockets) {
  return TransportFactory([rails = rails_of(sockets)](const ChannelInfo&) mutable {
    return open_rails(std::move(rails));
  });
}

TransportFactory healing_factory(TransportFactory& connection, bool is_first) {
  return TransportFactory(
      [connection = std::move(connection), is_first](const ChannelInfo& channel) mutable {
        const auto report = channel.report_slowdown;
        return open_healing(connection.make(channel), is_first,
                            {.on_lost = [report](const std::string& why) { report(why, ~0u); },
                             .on_resumed = [report] { report("it has resumed", 0); }});
      });
}

const TransportBinding kTcp([](nb::module_& module) {
  module.def("open_tcp", &tcp_factory);
  module.def("open_healing", &healing_factory, nb::arg("connection"), nb::arg("is_first"));
});

}  // namespace
}  // namespace ranklink
