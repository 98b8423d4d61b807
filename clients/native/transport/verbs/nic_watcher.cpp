#include "transport/verbs/nic_watcher.h"

#include <poll.h>

#include "base/process.h"

namespace ranklink {
namespace {

constexpr std::chrono::milliseconds kPortCheckInterval = 1s;

}  // namespace

std::string port_trouble(const Device& device, int port) {
  try {
    const ibv_port_state state = device.port(port).state;
    if (state == IBV_PORT_ACTIVE || state == IBV_PORT_ACTIVE_DEFER) return "";
    return state == IBV_PORT_DOWN ? "it is down" : "the subnet manager has not activated it";
  } catch (const Failure& failure) {
    return failure.text;
  }
}

NicWatcher::NicWatcher(ibv_context* context, int completion_fd, Listener& listener)
    : context_(context), completion_fd_(completion_fd), listener_(listener) {
  make_nonblocking(context->async_fd);
  make_nonblocking(completion_fd);
  try {
    thread_ = std::thread([this, async_fd = context->async_fd] { run(async_fd); });
  } catch (const std::system_error& error) {
    throw Failure{Code::kUnavailable, std::string("cannot start a NIC's thread: ") + error.what()};
  }
}

NicWatcher::~NicWatcher() {
  stop_.signal();
  thread_.join();
}

void NicWatcher::run(int async_fd) {
  become_background_thread("ranklink-nic");
  pollfd watched[] = {{stop_.fd(), POLLIN}, {async_fd, POLLIN}, {completion_fd_, POLLIN}};
  auto& [stop, async, completions] = watched;
  check_at_ = Clock::now() + kPortCheckInterval;
  for (bool is_soon = false;;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(check_at_ - Clock::now());
    poll(watched, std::size(watched), is_soon ? 1 : std::max<int>(left.count(), 0));
    if (stop.revents) return;
    // The descriptors of a NIC that has gone stay ready for ever.
    if ((async.revents && !read_async_events()) ||
        ((async.revents | completions.revents) & (POLLERR | POLLHUP | POLLNVAL))) {
      return listener_.on_gone();
    }
    is_soon = listener_.on_wake();
    if (Clock::now() < check_at_) continue;
    listener_.check_ports();
    check_at_ = Clock::now() + kPortCheckInterval;
  }
}

// False if no more will come.
bool NicWatcher::read_async_events() {
  for (ibv_async_event event; verbs().ibv_get_async_event(context_, &event) == 0;) {
    const ibv_event_type type = event.event_type;
    listener_.on_async_event(event);
    verbs().ibv_ack_async_event(&event);
    if (type == IBV_EVENT_DEVICE_FATAL) return false;
    if (type == IBV_EVENT_PORT_ERR) check_at_ = {};
  }
  return errno == EAGAIN || errno == EINTR;
}

}  // namespace ranklink
