// The memory in this rank that the peer may reach: regions, and send buffers that are on offer.
//
// A NIC needs keys for that. A region's keys travel through the daemons, and a send's in its Offer.
// A NIC that meets a destroyed key breaks its whole path. So a region's keys are destroyed only
// once the peer has answered Revoke with Revoked, and a send's once its Offer is answered.
#pragma once

#include <unordered_map>

#include "protocol/channel_state.h"
#include "protocol/inbound_frame.h"
#include "protocol/notify_slots.h"
#include "protocol/outbox.h"

namespace ranklink {

class LocalMemory {
 public:
  LocalMemory(const ChannelState& state, Outbox& outbox, InboundFrame& inbound, NotifySlots& slots)
      : state_(state), outbox_(outbox), inbound_(inbound), slots_(slots) {}

  void grant(uint64_t token, const Region& region);
  void on_connect();
  // True once the peer can no longer touch the region. Until then, call it again.
  bool revoke(uint64_t token);
  // Does not wait for the peer.
  void revoke_all();

  // A granted region's keys, for the peer's RemoteMemory::learn(). They are empty if the transport
  // has no NIC. Throws if the region cannot be registered.
  std::string expose(uint64_t token);
  // The keys of a send's buffer. They are empty if it cannot be registered, and must go as frames.
  std::string expose(const Request& send);
  bool is_exposed(const Request& send) const { return exposed_sends_.contains(send.seq); }
  // For a send whose Offer has been answered.
  void unexpose(const Request& send) { exposed_sends_.erase(send.seq); }
  // If the peer's NIC reads the buffer afterwards, the path is lost and the channel fails over.
  void revoke(const Request& send);

  void begin_put(const Frame& frame);
  void end_put(const Frame& frame);
  void on_get(const Frame& frame);
  void on_revoked(const Frame& frame);

 private:
  using ExposurePtr = std::unique_ptr<RemoteAccess::Exposure>;
  // Each registration of a region has a serial number, since a token may be published again.
  struct Exposed {
    uint64_t serial;
    ExposurePtr exposure;
  };

  void grant_directly(uint64_t token, const Region& region);
  std::pair<Status, Buffer> locate(const Frame& frame, uint64_t length) const;
  void answer(const Frame& frame, Outbox::Entry entry);

  const ChannelState& state_;
  Outbox& outbox_;
  InboundFrame& inbound_;
  NotifySlots& slots_;

  std::unordered_map<uint64_t, Region> regions_;  // These three are by token.
  std::unordered_map<uint64_t, Exposed> exposed_;
  std::unordered_multimap<uint64_t, Exposed> revoking_;
  std::unordered_map<uint64_t, ExposurePtr> exposed_sends_;  // By sequence number.
  uint64_t last_serial_ = 0;
  Status put_status_ = Status::kOk;  // Of the put that is arriving.
};

}  // namespace ranklink
