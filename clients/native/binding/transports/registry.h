// How a transport joins the module. Its file in this folder has a TransportBinding that defines
// `_native.open_NAME(...)`, whose result Python passes to `Channel.connect`.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <vector>

#include "binding/transports/descriptor.h"
#include "transport/polling_flag.h"
#include "transport/transport.h"

namespace ranklink {

namespace nb = nanobind;

// What a transport may need to know of the channel that it will carry.
struct ChannelInfo {
  int rank;
  int peer;
  const PollingFlag& polling_flag;
  // Tells Python why the channel now takes a slower path, with a bit for each path that is lost.
  std::function<void(std::string reason, uint32_t lost_paths)> report_slowdown;
};

// `_native.Transport`: holds a transport's descriptors until a channel makes the transport.
class TransportFactory {
 public:
  // `make` takes a ChannelInfo, and is called at most once, without the GIL.
  template <class Make>
  explicit TransportFactory(Make make)
      : make_([shared = std::make_shared<Make>(std::move(make))](const ChannelInfo& channel) {
          return (*shared)(channel);
        }) {}

  std::unique_ptr<Transport> make(const ChannelInfo& channel) {
    if (!make_) throw Failure{Code::kInvalid, "connect: this transport has been used already"};
    return std::exchange(make_, nullptr)(channel);
  }

 private:
  std::function<std::unique_ptr<Transport>(const ChannelInfo&)> make_;
};

// Define one at namespace scope. Its function is called when Python imports the module.
class TransportBinding {
 public:
  using Bind = void (*)(nb::module_&);

  explicit TransportBinding(Bind bind) { all().push_back(bind); }

  static void bind_all(nb::module_& module) {
    for (const Bind bind : all()) bind(module);
  }

 private:
  static std::vector<Bind>& all() {
    static std::vector<Bind> registered;
    return registered;
  }
};

}  // namespace ranklink
