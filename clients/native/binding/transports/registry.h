// How a transport joins the module. Its file in this folder has a TransportBinding that defines
// `_native.open_NAME(...)`, whose result Python passes to `Channel.connect`.
#pragma once

#include <nanobind/nanobind.h>
#include <sys/socket.h>

#include <functional>
#include <vector>

#include "transport/polling_flag.h"
#include "transport/transport.h"

namespace ranklink {

namespace nb = nanobind;

// A descriptor from the daemon, on its way to a transport.
class Descriptor {
 public:
  explicit Descriptor(int number) : file_(number) {}

  int fd() const { return file_.get(); }
  Fd take() { return std::move(file_); }

  // A daemon can die having handed over only one end of a channel. So each rank sends a ready byte,
  // and uses the channel only once it has the peer's.
  void send_ready() const { send(fd(), "\1", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

  // Whether the peer has its end. Empty until its ready byte arrives or its socket closes.
  std::optional<bool> receive_ready() const {
    char byte;
    const ssize_t got = recv(fd(), &byte, 1, MSG_DONTWAIT);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
    return got == 1;
  }

 private:
  Fd file_;
};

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
