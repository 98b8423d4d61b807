// The requests that this end starts: sends, puts, gets and notifies. It turns them into frames or
// copies, in the order of their posting, and completes them when the peer answers.
#pragma once

#include <set>

#include "protocol/context.h"
#include "protocol/local_memory.h"
#include "protocol/remote_memory.h"

namespace ranklink {

class Sender {
 public:
  Sender(const ChannelState& state, Outbox& outbox, LocalMemory& local, RemoteMemory& remote)
      : state_(state), outbox_(outbox), local_memory_(local), remote_memory_(remote) {}

  void post(RequestPtr request) {
    if (request->after || held_.contains(request->context)) [[unlikely]]
      return held_[request->context].push_back(std::move(request));
    queued_.push_back(std::move(request));
  }
  // Queues the requests whose streams have become ready. It throws a device's failure.
  bool is_holding() const { return !held_.empty(); }
  void release_held();
  void post_seal(uint64_t context, const Seal& seal);
  // Returns whether any request advanced.
  bool start_queued();
  // For a put or get whose bytes were copied without frames.
  void finish_copy(const RequestPtr& request);
  // For a put or get that the NIC could not carry out. It will go as frames.
  void requeue(const RequestPtr& request, size_t position);

  void drop_withdrawn();
  // Fails a send that has started. The message is still sent, from a copy, unless it is refused.
  void cancel(const RequestPtr& send, const Failure& why);
  void fail(const Failure& why);

  void on_credit(const Frame& frame);
  void on_accept(const Frame& frame);
  void on_done(const Frame& frame);
  void on_refuse(const Frame& frame, const Failure& why) { take_offered(frame)->fail(why); }
  Sink begin_reply(const Frame& frame);
  // The get that a Reply answers, and whether that is its last.
  const RequestPtr& get_of(const Frame& reply) { return awaited(reply, Op::kGet); }
  bool is_last(const Frame& reply) {
    const Request& get = *get_of(reply);
    return get.received.at_end(get.extents());
  }
  void end_reply(const Frame& frame);

  bool has_queued() const { return !queued_.empty(); }
  bool has_offers() const { return offers_ > 0; }
  bool is_copying() const { return is_copying_; }
  // Cancelled offers do not count, since a peer of the first release may never answer them.
  bool is_busy() const {
    return has_queued() || is_holding() || awaited_.size() > cancelled_offers_.size();
  }

 private:
  enum class Progress { kFinished, kUnfinished, kBlocked };

  Progress start(const RequestPtr& request);
  Progress start_send(const RequestPtr& send);
  Progress copy_directly(const RequestPtr& request);
  Progress frame_put(const RequestPtr& put);
  Progress frame_get(const RequestPtr& get);
  void frame_seal_or_probe(const RequestPtr& request);
  void frame_notify(const RequestPtr& request);
  void await_answer(const RequestPtr& request);
  const RequestPtr& awaited(const Frame& answer, Op op);
  RequestPtr take_offered(const Frame& answer);

  const ChannelState& state_;
  Outbox& outbox_;
  LocalMemory& local_memory_;
  RemoteMemory& remote_memory_;

  // A request that waits for its stream holds back the later ones of its context, and no others.
  pool::Map<uint64_t, pool::Deque<RequestPtr>> held_;
  pool::Deque<RequestPtr> queued_;
  bool is_copying_ = false;                  // The first queued request is partly copied.
  pool::Map<uint64_t, RequestPtr> awaited_;  // Offers, puts and gets, by sequence number.
  std::set<uint64_t> cancelled_offers_;
  uint64_t next_seq_ = 1;
  uint64_t credit_ = kInitialCredit;
  uint64_t offers_ = 0;
  uint64_t unanswered_ = 0;  // Puts, and Get frames.
  uint64_t unanswered_gets_ = 0;
};

}  // namespace ranklink
