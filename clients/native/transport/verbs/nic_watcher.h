#pragma once

#include <thread>

#include "base/clock.h"
#include "base/mailbox.h"
#include "transport/verbs/device.h"

namespace ranklink {

// Why a port cannot carry traffic, or nothing.
std::string port_trouble(const Device& device, int port);

// The thread that waits for one NIC's events. Were each channel to watch these descriptors, every
// event would wake them all, and Linux would refuse more than 500.
class NicWatcher {
 public:
  class Listener {
   public:
    // Follows every wait. Returns whether to call it again in a millisecond.
    virtual bool on_wake() = 0;
    virtual void on_async_event(const ibv_async_event& event) = 0;
    // The last call.
    virtual void on_gone() = 0;
    // Follows each port event, and each second, since not every driver sends one.
    virtual void check_ports() = 0;

   protected:
    ~Listener() = default;
  };

  NicWatcher(ibv_context* context, int completion_fd, Listener& listener);
  ~NicWatcher();

 private:
  void run(int async_fd);
  bool read_async_events();

  ibv_context* const context_;
  const int completion_fd_;
  Listener& listener_;
  Time check_at_ = {};
  EventFd stop_;
  std::thread thread_;
};

}  // namespace ranklink
