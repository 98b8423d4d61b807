// The peer's messages. It gives each to the receive that the matcher finds, returns credit, answers
// offers, and drops the messages of contexts that this end has sealed.
#pragma once

#include "protocol/matcher.h"
#include "protocol/pull_choice.h"
#include "protocol/sender.h"
#include "protocol/uploads.h"

namespace ranklink {

class Receiver {
 public:
  Receiver(const ChannelState& state, Outbox& outbox, InboundFrame& inbound, Matcher& matcher,
           RemoteMemory& remote, Sender& sender, Uploads& uploads)
      : state_(state),
        outbox_(outbox),
        inbound_(inbound),
        matcher_(matcher),
        remote_memory_(remote),
        sender_(sender),
        uploads_(uploads) {}

  void begin_message(const Frame& frame);
  void end_message(const Frame& frame);
  void on_offer(const Frame& frame);
  void begin_data(const Frame& frame);
  void end_data(const Frame& frame);
  void on_seal(const Frame& frame, const Failure& why);
  void on_probe(const Frame& frame);

  // Gives a receive the held message that the matcher found for it.
  void deliver(const RequestPtr& receive, Message& message);
  // A message for a device is parked until the receive's stream is ready, and until any substitute
  // has all of it. This delivers those that can be delivered now.
  void deliver_parked();
  bool awaits_substitute() const { return awaits_substitute_; }
  void discard_parked();
  // The receive whose buffer the inbound frame is filling.
  const RequestPtr& reading() const { return reading_; }
  // Copies the next piece of a rendezvous message straight from the sender's buffer.
  bool is_pulling() const { return !pulls_.empty(); }
  void pull();
  // The two answers to an Offer: its bytes have been copied, or must come as frames from `from` on.
  void finish_copy(const RequestPtr& receive, uint64_t offer);
  void accept(const RequestPtr& receive, uint64_t offer, uint64_t from = 0);

  // Fails a receive that is matched and unfinished. The next receive gets its message, unless that
  // is a collective's. While a NIC is writing to the buffer, it does nothing and returns false.
  bool cancel(const RequestPtr& receive, const Failure& why);
  // Undoes a receive that has succeeded.
  void give_back(const Request& receive);
  void fail(const Failure& why);

  // No receive will be posted in this context again. Tells the peer, and drops its messages.
  void close_context(uint64_t context, const Seal& seal);
  // Fails the messages and collectives of the context's group on this channel, at both ends.
  bool can_break_group(uint64_t context) const;
  void break_group(uint64_t context, const Failure& why);
  const SealedContexts& seals() const { return seals_; }

 private:
  struct Pull {
    RequestPtr receive;
    uint64_t offer;
    uint64_t address;
    uint64_t done = 0;
  };

  struct Parked {
    RequestPtr receive;
    Message message;
  };

  bool must_park(const Request& receive, const Message& message);
  void upload(const RequestPtr& receive, Buffer bytes);
  bool unpark(const RequestPtr& receive, const Failure& why);
  RequestPtr substitute_for(const Request& receive, uint64_t arrived);
  void match(Matcher::Key key, Message& message);
  void fail_mismatch(const RequestPtr& receive, const Message& message);
  void return_credit(uint64_t size);
  void start_pull_or_accept(const RequestPtr& receive, const Message& message);
  bool pull_piece(Pull& pull);
  RequestPtr replace(const RequestPtr& receive);
  void restore(const Request& receive, RequestPtr substitute);
  void seal(uint64_t context, const Seal& seal);
  void drop(const Message& message, const Failure& why);
  void refuse(uint64_t offer, const Failure& why);

  const ChannelState& state_;
  Outbox& outbox_;
  InboundFrame& inbound_;
  Matcher& matcher_;
  RemoteMemory& remote_memory_;
  Sender& sender_;
  Uploads& uploads_;

  RequestPtr reading_;
  bool is_dropping_ = false;  // The inbound Message has been dropped.
  uint64_t credit_used_ = 0;  // As the sender sees it, so this includes `credit_to_return_`.
  uint64_t credit_to_return_ = 0;
  uint64_t offers_ = 0;
  pool::Deque<Pull> pulls_;
  PullChoice pull_choice_;
  pool::Map<uint64_t, RequestPtr> accepted_;  // By the Offer's sequence number.
  SealedContexts seals_;
  std::vector<Parked> parked_;
  bool awaits_substitute_ = false;
};

}  // namespace ranklink
