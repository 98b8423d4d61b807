#include "transport/shm/shm.h"

#include "binding/transports/registry.h"
#include "transport/shm/fence.h"

namespace ranklink {
namespace {

TransportFactory shm_factory(Descriptor& memfd, Descriptor& socket) {
  return TransportFactory(
      [memfd = memfd.take(), socket = socket.take()](const ChannelInfo& channel) mutable {
        return open_shm(memfd, std::move(socket), channel.rank > channel.peer, channel.polling_flag,
                        [report = channel.report_slowdown](std::string why) { report(why, 0); });
      });
}

const TransportBinding kShm([](nb::module_& module) {
  module.def("open_shm", &shm_factory);
  module.def("interrupt_copies", &interrupt_copies);
});

}  // namespace
}  // namespace ranklink
