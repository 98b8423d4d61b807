// Ending a message's send or receive half-way, without harm to the channel.
//
// The caller needs its buffer back at once, but the stream must go on as the peer expects. So a
// substitute request, with memory of its own, takes the place of the cancelled one.
#include <algorithm>
#include <cstring>

#include "protocol/protocol.h"

namespace ranklink {
namespace {

// It gets a copy of the first `bytes` of the buffer. A failed collective's data is of no use.
RequestPtr substitute_for(const Request& request, uint64_t bytes) {
  RequestPtr substitute = make_request(request.op, request.peer);
  substitute->context = request.context;
  substitute->dtype = request.dtype;
  substitute->started = true;
  substitute->seq = request.seq;
  substitute->sent = request.sent;
  substitute->received = request.received;
  substitute->whole.length = request.whole.length;
  if (request.op == Op::kRecv && is_collective(request.context)) return substitute;
  substitute->storage = std::make_unique_for_overwrite<std::byte[]>(request.whole.length);
  substitute->whole.local = substitute->storage.get();
  if (bytes > 0) std::memcpy(substitute->whole.local, request.whole.local, bytes);
  return substitute;
}

}  // namespace

bool Protocol::withdraw(const RequestPtr& request, const Failure& why) {
  if (request->started || request->op == Op::kRecv) return false;
  if (request->op == Op::kWait) slot_waits_.erase({request->slot, request->order});
  request->fail(why);
  // One that is in the middle of the queue is passed over when its turn comes.
  while (!queued_.empty() && queued_.back()->done()) queued_.pop_back();
  while (!queued_.empty() && queued_.front()->done()) queued_.pop_front();
  return true;
}

bool Protocol::cancel_receive(const RequestPtr& receive, const Failure& why) {
  RequestPtr substitute = std::exchange(receive->partner, nullptr);
  if (substitute) {
    substitute->partner = nullptr;
  } else if (!(substitute = replace_receive(receive))) {
    return false;
  }
  if (!is_collective(receive->context)) restore(*receive, std::move(substitute));
  receive->fail(why);
  return true;
}

// Null while a NIC is writing to the buffer.
RequestPtr Protocol::replace_receive(const RequestPtr& receive) {
  const uint64_t length = receive->whole.length;
  const bool is_reading = in_.request == receive;
  const auto accepted = accepted_.find(receive->seq);
  if (!is_reading && accepted == accepted_.end()) {
    const auto pull = std::ranges::find(pulls_, receive, &Pull::receive);
    if (pull == pulls_.end()) return nullptr;
    return pull->receive = substitute_for(*receive, pull->done);
  }
  const bool is_eager = accepted == accepted_.end();
  const uint64_t framed = is_eager ? length : receive->received.position(length);
  const uint64_t arrived = framed - (is_reading ? in_.left : 0);
  RequestPtr substitute = substitute_for(*receive, arrived);
  if (!is_eager) accepted->second = substitute;
  if (is_reading) {
    in_.request = substitute;
    in_.sink = substitute->sink_at(arrived);
  }
  return substitute;
}

void Protocol::give_back(const Request& request) {
  if (has_discarded_) return;
  if (request.op == Op::kWait) return raise_slot(request.slot);
  RequestPtr substitute = substitute_for(request, request.whole.length);
  substitute->complete();
  restore(request, std::move(substitute));
}

void Protocol::restore(const Request& receive, RequestPtr substitute) {
  Message message{peer_, receive.dtype, receive.whole.length};
  message.substitute = std::move(substitute);
  if (const RequestPtr next = matcher_->claim_or_restore(receive, message)) deliver(next, message);
}

void Protocol::cancel_send(const RequestPtr& send, const Failure& why) {
  const RequestPtr substitute = substitute_for(*send, send->whole.length);
  outbox_.replace(*send, substitute);
  if (const auto offer = awaited_.find(send->seq); offer != awaited_.end()) {
    offer->second = substitute;
    // The offer has the old buffer's address, so the peer must ask for frames instead.
    if (DirectAccess* direct = transport_->direct()) direct->allow_pulls(false);
    stale_offers_.insert(send->seq);
  }
  send->fail(why);
}

}  // namespace ranklink
