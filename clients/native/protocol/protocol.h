// The rules of one channel. It knows nothing of threads: its Channel holds a lock round every call.
//
//   eager send        Message ->                    it costs credit, which Credit returns
//   rendezvous send   Offer ->  <- Done             the receiver copied the bytes itself, or
//                     Offer ->  <- Accept  Data ->  or
//                     Offer ->  <- Refuse           the receiver's group has ended
//   put               Put ... Put ->  <- Done       or a direct copy, then Notify if asked
//   get               Get ->  <- Reply              for each piece, or a direct copy
//
// Protocol opens and fails the channel, and hands each frame that arrives to its owner:
//
//   Sender         the requests that this end starts       Accept, Done, Refuse, Reply, Credit
//   Receiver       the peer's messages                     Message, Offer, Data, Seal, Probe
//   NotifySlots    the peer's notifies                     Notify
//   LocalMemory    what the peer may reach in this rank    Put, Get, Revoked
//   RemoteMemory   what a NIC can reach in the peer        Revoke
//
// The frames are the same for buffers on a device. Outbox stages them on the way out, and Uploads
// on the way in.
#pragma once

#include "protocol/receiver.h"

namespace ranklink {

class Protocol {
 public:
  // transmit(), receive() and Receiver::deliver() throw a Failure when the channel must break.
  // receive() throws this when the peer has closed the channel.
  struct PeerClosed {
    Failure why;
  };

  // `device` is needed only for device buffers.
  Protocol(int rank, int peer, std::shared_ptr<Matcher> matcher, bool is_default,
           DeviceUser* device = nullptr)
      : is_default_(is_default), matcher_(std::move(matcher)), state_{rank, peer, device} {}
  Protocol(const Protocol&) = delete;

  // Requests that were posted earlier can start now. The transport must live until disconnect().
  void connect(Transport& transport);
  void disconnect();

  // Queues any request but a receive, which goes to the matcher.
  void post(RequestPtr request);
  // Each does a bounded amount of work, and returns whether it did any.
  bool transmit();
  bool receive();
  // Completes what a device has finished. It needs no transport, and throws as receive() does.
  void resume();
  // From now on, receive() reads all that has arrived, however far behind the device is.
  void drain() { is_draining_ = true; }

  // Fails a request that has not started, and returns true. Otherwise it does nothing.
  bool withdraw(const RequestPtr& request, const Failure& why);
  // Undoes a receive or wait that has succeeded.
  void give_back(const Request& request);
  // Fails every request, now and later. Messages and notifies that arrived whole can still be
  // received, until discard_received().
  void fail(const Failure& why);
  void discard_received();
  // After fail(): tells the peer why.
  void send_close();

  Sender& sender() { return sender_; }
  Receiver& receiver() { return receiver_; }
  LocalMemory& local_memory() { return local_memory_; }
  RemoteMemory& remote_memory() { return remote_memory_; }
  Matcher& matcher() const { return *matcher_; }

  const std::optional<Failure>& failure() const { return state_.failure; }
  bool peer_handles_seals() const { return state_.peer_handles_seals; }
  // Whether a send, put, get or notify is unfinished.
  bool is_sending() const {
    return sender_.is_busy() || is_writing() || outbox_.has_lent_sends() ||
           remote_memory_.has_puts_or_gets();
  }
  bool has_backlog() const { return sender_.has_queued() || is_writing() || is_copying(); }
  uint64_t frames_pushed() const { return outbox_.pushed(); }
  // Whether there are bytes that the transport has not taken.
  bool is_writing() const { return !outbox_.empty(); }
  // Whether receive() reads nothing more until a device has caught up.
  bool awaits_upload() const { return inbound_.has_header() && inbound_.left() == 0; }
  bool awaits_transport() const { return outbox_.is_writable(); }
  // Whether bytes for a region, or for kEveryRegion, are still on their way to a device.
  bool is_uploading(uint64_t token) const { return uploads_.writes(token); }
  bool nic_reaches_devices() const { return state_.remote() && state_.remote()->reaches_devices(); }
  // Whether transmit() has work that waits for neither the transport nor the peer.
  bool is_copying() const { return receiver_.is_pulling() || sender_.is_copying(); }

 private:
  bool collect_nic_transfers();
  void on_header();
  void choose_destination();
  bool upload_payload();
  void on_payload();
  void check_hello();
  void check_sequence();

  const bool is_default_;
  const std::shared_ptr<Matcher> matcher_;
  ChannelState state_;
  uint64_t expected_seq_ = 1;
  bool has_discarded_ = false;
  bool is_draining_ = false;

  InboundFrame inbound_;
  Outbox outbox_{state_};
  Uploads uploads_{state_};
  NotifySlots slots_;
  LocalMemory local_memory_{state_, outbox_, inbound_, slots_};
  RemoteMemory remote_memory_{state_, outbox_};
  Sender sender_{state_, outbox_, local_memory_, remote_memory_};
  Receiver receiver_{state_, outbox_, inbound_, *matcher_, remote_memory_, sender_, uploads_};
};

}  // namespace ranklink
