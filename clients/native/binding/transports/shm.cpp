#include "transport/shm/shm.h"

#include "binding/transports/registry.h"

namespace ranklink {
namespace {

TransportFactory shm_factory(Descriptor& memfd, Descriptor& socket) {
  return TransportFactory(
      [memfd = memfd.take(), socket = socket.take()](const ChannelInfo& channel) mutable {
        return open_shm(memfd, std::move(socket), channel.rank > channel.peer, channel.polling_flag,
                        [report = channel.report_slowdown](std::string why) { report(why, 0); });
      });
}

const TransportBinding kShm([](nb::module_& module) { module.def("open_shm", &shm_factory); });

}  // namespace
}  // namespace ranklink
