// The rules of one channel: what is sent for each operation, and what each frame does on arrival.
// It knows nothing of threads; its Channel holds a lock round every call.
//
//   small send   Message ->                      within the window; Credit refills it
//   large send   Offer ->  <- Done               the receiver copies the bytes itself, or
//                Offer ->  <- Accept  Data ->    or
//                Offer ->  <- Refuse             if the receiver's group has ended
//   put          Put ... Put ->  <- Done         or a direct copy, then Notify if asked
//   get          Get ->  <- Reply                for each piece, or a direct copy
#pragma once

#include <array>
#include <memory>
#include <set>
#include <unordered_map>

#include "protocol/matcher.h"
#include "protocol/number_set.h"
#include "protocol/outbox.h"

namespace ranklink {

class Protocol {
 public:
  // How this end ends a context.
  struct Seal {
    Failure why;
    // The messages that this end has offered are given up too.
    bool breaks;
    uint64_t number = 0;  // Of the first collective that has failed.
  };

  Protocol(int rank, int peer, std::shared_ptr<Matcher> matcher, bool is_default)
      : rank_(rank), peer_(peer), is_default_(is_default), matcher_(std::move(matcher)) {}

  // Operations that were posted before this start now. The transport outlives every call up to
  // disconnect().
  void connect(Transport& transport);
  void disconnect() { transport_ = nullptr; }

  // deliver, transmit and receive throw a Failure when the channel must break, and this when the
  // peer has closed it.
  struct PeerClosed {
    Failure why;
  };
  // Queues anything but a receive, which goes to the matcher.
  void post(RequestPtr request);
  // Gives a receive the held message that the matcher found for it.
  void deliver(const RequestPtr& receive, Message& message);
  // Each does a bounded amount of work, and says whether it did any.
  bool transmit();
  bool receive();

  // Fails a request if nothing of it has left yet, and says whether that was so.
  bool withdraw(const RequestPtr& request, const Failure& why);
  // Fails a receive that is matched and unfinished. The next receive gets its message, unless that
  // is a collective's. False, with nothing done, while a NIC is writing to the buffer.
  bool cancel_receive(const RequestPtr& receive, const Failure& why);
  // Undoes a receive or wait that has succeeded.
  void give_back(const Request& request);
  // Fails a send that has started. It goes on from a copy, unless the peer refuses it.
  void cancel_send(const RequestPtr& send, const Failure& why);
  // Whether the peer's NIC may still read the send's buffer.
  bool is_exposed(const Request& send) const { return offered_.contains(send.seq); }
  // Takes that away. If the NIC then tries, the path is lost, and the channel moves to another.
  void unexpose(const Request& send) { offered_.erase(send.seq); }

  // No receive will be posted in this context again. Tells the peer, and drops its messages.
  void close_context(uint64_t context, const Seal& seal);
  // Fails the traffic of the context's group on this lane, at both ends.
  bool can_break_group(uint64_t context) const;
  void break_group(uint64_t context, const Failure& why);

  void grant(uint64_t token, const Region& region);
  // True once the peer can no longer touch the region; until then, call it again.
  bool revoke(uint64_t token);
  // The keys by which the peer's NIC can reach a granted region; empty if there is no NIC.
  // The peer is given them by learn(). Throws if the region cannot be registered.
  std::string expose(uint64_t token);
  void learn(uint64_t token, std::string_view opaque);

  // Fails everything in flight and to come. Messages and notifies that arrived whole stay.
  void fail(const Failure& why);
  void discard_received();
  // After fail(): tells the peer why.
  void send_close();

  const std::optional<Failure>& failure() const { return failure_; }
  bool peer_handles_seals() const { return peer_handles_seals_; }
  Matcher& matcher() const { return *matcher_; }
  // Whether a send, put, get or notify is unfinished. An older peer may never answer a stale offer.
  bool is_sending() const {
    return !queued_.empty() || awaited_.size() > stale_offers_.size() || !outbox_.empty() ||
           one_sided_flights_ > 0;
  }
  bool has_backlog() const { return !queued_.empty() || is_writing() || is_copying(); }
  // Whether there are bytes that the transport has not taken.
  bool is_writing() const { return !outbox_.empty(); }
  // Whether transmit() has work that does not depend on the transport or the peer.
  bool is_copying() const { return !pulls_.empty() || copying_; }

 private:
  // A large message that the receiver copies from the sender's buffer.
  struct Pull {
    RequestPtr receive;
    uint64_t seq;
    uint64_t address;
    uint64_t done = 0;
  };
  // The frame that is being read.
  struct Inbound {
    Frame frame;
    size_t header_read = 0;
    Sink sink;
    size_t left = 0;
    RequestPtr request;  // Whose buffer the sink fills.
    pool::String text;   // The payload, if it has no buffer yet.
    bool is_dropped = false;
  };
  // A NIC cannot reduce, so such a message lands here first.
  struct Staging {
    std::unique_ptr<std::byte[]> bytes;
    Extent extent;
  };
  // A put, get or large receive that a NIC is carrying out.
  struct Flight {
    RequestPtr request;
    uint64_t offer = 0;
    std::vector<Frame> then;  // To send when it has ended.
    std::unique_ptr<Staging> staging;
  };
  // Each registration of a region has a serial number, since a token may be published again.
  struct Exposed {
    uint64_t serial;
    std::unique_ptr<RemoteAccess::Exposure> exposure;
  };
  struct Learned {
    uint64_t serial;
    std::string keys;
  };
  // A context that one end or both have sealed.
  struct Ending {
    std::optional<Failure> mine;
    std::optional<Failure> theirs;
    bool is_closed = false;
  };
  enum class Step { kFinished, kUnfinished, kBlocked };

  // protocol_transmit.cpp
  bool start_queued();
  Step start(const RequestPtr& request);
  Step start_send(const RequestPtr& send);
  Step copy_directly(const RequestPtr& request);
  Step frame_put(const RequestPtr& put);
  Step frame_get(const RequestPtr& get);
  void frame_news(const RequestPtr& request);
  void frame_notify(const RequestPtr& request);
  bool pull();
  bool pull_piece(Pull& pull, uint64_t length);
  void finish_fetch(const RequestPtr& receive, uint64_t seq);
  void accept(const RequestPtr& receive, uint64_t seq, uint64_t from = 0);

  // protocol_cancel.cpp
  RequestPtr replace_receive(const RequestPtr& receive);
  void restore(const Request& receive, RequestPtr substitute);

  // protocol_context.cpp
  void seal(uint64_t context, const Seal& seal);
  const Failure* own_seal(uint64_t context) const;
  const Failure* any_seal(uint64_t context) const;
  void drop(const Message& message, const Failure& why);
  void refuse(uint64_t offer, const Failure& why);
  Failure reason_in_frame() const;
  void end_refuse();
  void end_seal();
  void end_probe();

  // protocol_remote.cpp
  RemoteAccess* remote() const { return transport_ ? transport_->remote() : nullptr; }
  bool conceal(uint64_t token);
  void end_revoke();
  void end_revoked();
  std::string expose_message(const Request& send);
  bool start_flight(const RequestPtr& request);
  bool start_fetch(const RequestPtr& receive, const Message& message);
  bool land_flights();
  void stop_flights(const Failure& why);

  // protocol_receive.cpp
  bool read_header();
  bool read_payload();
  void begin_frame();
  void end_frame();
  void read_as_text();
  void check_greeting();
  void check_sequence();
  void fail_mismatch(const RequestPtr& receive, const Message& message);
  void arrive(Matcher::Key key, Message& message);
  void begin_message();
  void end_message();
  void end_offer();
  void end_accept();
  void begin_data();
  void end_data();
  void begin_put();
  void end_put();
  void end_get();
  void begin_reply();
  void end_reply();
  void end_done();
  void raise_slot(uint32_t slot);
  void refund(uint64_t size);
  void answer(Outbox::Entry entry);
  const RequestPtr& awaited(Op op);
  RequestPtr take_offered();
  std::pair<Status, std::byte*> locate(uint64_t length) const;

  const int rank_;
  const int peer_;
  const bool is_default_;
  const std::shared_ptr<Matcher> matcher_;
  Transport* transport_ = nullptr;
  std::optional<Failure> failure_;
  bool has_discarded_ = false;
  std::unordered_map<uint64_t, Region> grants_;
  std::map<uint64_t, Ending> endings_;  // By context.

  pool::Deque<RequestPtr> queued_;
  bool copying_ = false;                     // The first of them is being copied directly.
  pool::Map<uint64_t, RequestPtr> awaited_;  // Offers, puts and gets, by my number.
  Outbox outbox_;
  uint64_t next_seq_ = 1;
  uint64_t credit_ = kEagerWindow;
  uint64_t offers_out_ = 0;
  uint64_t unanswered_ = 0;
  uint64_t unanswered_gets_ = 0;
  std::set<uint64_t> stale_offers_;  // Their buffers have gone back to their owners.

  Inbound in_;
  bool greeted_ = false;
  bool peer_handles_seals_ = false;
  uint64_t expected_seq_ = 1;
  uint64_t window_used_ = 0;  // As the sender sees it: `refundable_` has not been sent yet.
  uint64_t refundable_ = 0;
  uint64_t offers_in_ = 0;
  Status put_status_ = Status::kOk;
  pool::Deque<Pull> pulls_;
  pool::Map<uint64_t, RequestPtr> accepted_;  // Receives, by the peer's number.
  std::array<uint64_t, kNotifySlots> raised_ = {};
  pool::Map<std::pair<int, uint64_t>, RequestPtr> slot_waits_;  // By slot and order.
  uint64_t last_wait_ = 0;

  pool::Deque<Flight> flights_;
  size_t one_sided_flights_ = 0;
  uint64_t last_serial_ = 0;
  std::unordered_map<uint64_t, Exposed> exposed_;  // These three go by token.
  std::unordered_multimap<uint64_t, Exposed> revoking_;
  std::unordered_map<uint64_t, Learned> keys_;
  NumberSet revoked_;
  std::unordered_map<uint64_t, std::unique_ptr<RemoteAccess::Exposure>> offered_;  // By my number.
};

}  // namespace ranklink
