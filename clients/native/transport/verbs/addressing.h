#pragma once

#include <memory>
#include <string>

#include "transport/verbs/device.h"
#include "transport/verbs/verbs.h"

namespace ranklink {

// Where one end of a path is in the network. It takes that end's queue pairs from RESET to RTS.
class Addressing {
 public:
  // Throws an Unavailable failure if the port lacks the GID or the partition key.
  Addressing(const PathSettings& settings, std::shared_ptr<Device> device);

  // All but the queue pairs' numbers.
  const QueueAddress& address() const { return address_; }

  // Where the GID is in the port's table now. Throws an Unavailable failure if it has gone.
  int current_gid_index() const;

  // From RESET to INIT. Returns an errno value.
  int initialize(ibv_qp* queue) const;
  // From INIT to RTS, with the peer's queue pair `number`. Returns why it failed, or nothing. On
  // RoCE it waits for ARP, for seconds if no answer comes.
  std::string connect(ibv_qp* queue, const QueueAddress& peer, uint32_t number) const;

 private:
  uint16_t find_partition() const;
  ibv_ah_attr route_to(const QueueAddress& peer) const;

  const PathSettings settings_;
  const std::shared_ptr<Device> device_;
  const ibv_port_attr port_;
  const uint16_t partition_index_;
  QueueAddress address_;
};

}  // namespace ranklink
