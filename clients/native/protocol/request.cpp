#include "protocol/request.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "protocol/context.h"

namespace ranklink {

void Request::complete() {
  if (partner) [[unlikely]] {
    const RequestPtr receive = std::exchange(partner, nullptr);
    receive->partner = nullptr;
    receive->take_from(*this);
  }
  if (timeline) [[unlikely]]
    add_span();
  const uint32_t before = state_.fetch_or(kDone, std::memory_order_acq_rel);
  if (before & kSleeping) syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, INT_MAX);
  if (before & kWatched) mailbox_->post({id_});
}

void Request::add_span() const {
  timeline->add({nanoseconds_of(span_start), nanoseconds_of(Clock::now()), context, shown_tag(),
                 size(), peer, span_kind, failure.has_value(),
                 op != Op::kCollective && is_collective(context)});
}

// A channel that breaks may find one request in several of its queues.
void Request::fail(const Failure& why) {
  if (done()) return;
  failure = why;
  complete();
}

RequestPtr Request::make_substitute(uint64_t bytes) const {
  RequestPtr substitute = make_request(op, peer);
  substitute->context = context;
  substitute->dtype = dtype;
  substitute->started = true;
  substitute->seq = seq;
  substitute->sent = sent;
  substitute->received = received;
  substitute->whole.local.size = size();
  // Nothing needs what a failed collective receives, so that is discarded.
  if (op == Op::kRecv && is_collective(context)) return substitute;
  substitute->storage_ = Chunk::pageable(size());
  substitute->whole.local = substitute->storage_.buffer;
  if (!buffer().is_on_device()) copy_bytes(substitute->buffer(), buffer().slice(0, bytes));
  return substitute;
}

// On the inward stream, it follows the copies that have brought a receive's bytes so far.
DeviceCopyPtr Request::fill(const Request& substitute, uint64_t bytes, DeviceUser* device) const {
  if (!buffer().is_on_device() || !substitute.storage_.owner) return nullptr;
  return device->copier().download(substitute.storage_, buffer().slice(0, bytes), SideStream::kIn);
}

void Request::take_from(const Request& substitute) {
  if (substitute.failure) return fail(*substitute.failure);
  sink_at(0).take(substitute.buffer());
  complete();
}

bool Request::sleep_until(Time deadline) {
  const uint32_t state = state_.fetch_or(kSleeping, std::memory_order_acq_rel) | kSleeping;
  const auto left = std::chrono::nanoseconds(deadline - Clock::now()).count();
  if (!(state & kDone) && left > 0) {
    constexpr long kSecond = 1'000'000'000;
    const timespec timeout{left / kSecond, left % kSecond};
    syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, state, &timeout);
  }
  return done();
}

bool Request::watch(Mailbox& mailbox, uint64_t id) {
  if (!(state_.load(std::memory_order_relaxed) & kWatched)) {
    mailbox_ = &mailbox;
    id_ = id;
  }
  return !(state_.fetch_or(kWatched, std::memory_order_acq_rel) & kDone);
}

}  // namespace ranklink
