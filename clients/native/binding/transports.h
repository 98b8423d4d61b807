// How a transport joins the module. Its binding file registers a function that defines
// `_native.open_NAME(...)`, whose result Python passes to `Channel.connect`.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <vector>

#include "transport/presence.h"
#include "transport/transport.h"

namespace ranklink {

// What a transport may need to know of the channel that it will carry.
struct ChannelContext {
  int rank;
  int peer;
  const Presence& presence;
  // Tells Python why the channel now takes a slower path, with a bit for each path that is lost.
  std::function<void(std::string reason, uint32_t lost_paths)> report_slowdown;
};

// `_native.Transport`: holds a transport's descriptors until a channel makes the transport.
class TransportFactory {
 public:
  // `make` takes a ChannelContext, and is called at most once, without the GIL.
  template <class Make>
  explicit TransportFactory(Make make)
      : make_([shared = std::make_shared<Make>(std::move(make))](const ChannelContext& context) {
          return (*shared)(context);
        }) {}

  std::unique_ptr<Transport> make(const ChannelContext& context) {
    if (!make_) throw Failure{Code::kInvalid, "connect: this transport has been used already"};
    return std::exchange(make_, nullptr)(context);
  }

 private:
  std::function<std::unique_ptr<Transport>(const ChannelContext&)> make_;
};

}  // namespace ranklink
