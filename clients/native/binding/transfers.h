// The calls that move data. Each checks its arguments, and returns a Pending unless it is done.
#pragma once

#include "binding/pending.h"

namespace ranklink {

// A worker as Python holds it.
struct WorkerHandle {
  std::shared_ptr<Runtime> runtime;

  Worker& get() const { return runtime->worker(); }
};

// A channel as Python holds it.
struct ChannelHandle {
  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<Channel> channel;

  Channel& get() const {
    runtime->worker();
    return *channel;
  }
};

void bind_channel_transfers(nb::class_<ChannelHandle>& channel);

}  // namespace ranklink
