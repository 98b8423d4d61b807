#include "transport/verbs/shared_queues.h"

#include <cstdio>
#include <map>
#include <set>

#include "base/process.h"

namespace ranklink {
namespace {

// The buffers at the smallest scale, which is for a low RLIMIT_MEMLOCK.
constexpr size_t kSharedReceives = 64, kSharedSends = 32, kSharedBounces = 2;
constexpr size_t kFullScale = 8;
constexpr size_t kSlotsPerBounce = SharedQueues::kBounceBytes / Slots::kBytes;
// Drivers add one entry, and round up to a power of two.
constexpr size_t kCompletionEntries = 8191;
// Far more than a peer that keeps to its window can cause.
constexpr size_t kMaxPending = 1 << 16;
// Not every driver reports the last WQE, so one that never has is waited for only once.
constexpr Duration kLastWqeTimeout = 20ms;

struct QueuesByDevice {
  std::mutex mutex;
  std::map<const Device*, std::weak_ptr<SharedQueues>> all;
};

int post_receive(std::byte* slot, uint32_t key, Completion::Kind kind, auto post, auto* queue) {
  ibv_sge piece{reinterpret_cast<uint64_t>(slot), Slots::kBytes, key};
  ibv_recv_wr work{.wr_id = Completion::id(kind, slot), .sg_list = &piece, .num_sge = 1};
  ibv_recv_wr* refused;
  return post(queue, &work, &refused);
}

std::string describe_status(const ibv_wc& completion) {
  char numbers[48];
  std::snprintf(numbers, sizeof numbers, " (status %d, vendor_err 0x%x)", completion.status,
                completion.vendor_err);
  return verbs().ibv_wc_status_str(completion.status) + std::string(numbers);
}

}  // namespace

std::shared_ptr<SharedQueues> SharedQueues::of(const std::shared_ptr<Device>& device) {
  auto& known = per_process<QueuesByDevice>();
  std::lock_guard lock(known.mutex);
  std::erase_if(known.all, [](const auto& entry) { return entry.second.expired(); });
  auto queues = known.all[device.get()].lock();
  if (queues) return queues;
  // A forked child has no watcher to join.
  queues.reset(new SharedQueues(device), [depth = fork_depth()](SharedQueues* unused) {
    if (depth == fork_depth()) delete unused;
  });
  known.all[device.get()] = queues;
  return queues;
}

SharedQueues::SharedQueues(std::shared_ptr<Device> device) : device_(std::move(device)) {
  events_ = own(verbs().ibv_create_comp_channel(device_->context()),
                verbs().ibv_destroy_comp_channel, "cannot make a queue on " + device_->name());
  try {
    make_buffers(kFullScale);
  } catch (const Failure&) {
    make_buffers(1);
  }
  watcher_.emplace(device_->context(), events_->fd, static_cast<Listener&>(*this));
}

void SharedQueues::make_buffers(size_t scale) {
  const ibv_device_attr& limits = device_->attributes();
  const size_t most = limits.max_srq > 0 ? std::min(limits.max_srq_wr, limits.max_cqe / 2) : 0;
  shared_receives_ = std::min(kSharedReceives * scale, most);
  const size_t sends = kSharedSends * scale, bounces = kSharedBounces * scale;
  slots_.emplace(device_, 1 + sends + bounces * kSlotsPerBounce + shared_receives_);
  size_t next = 1;
  for (; free_slots_.size() < sends; ++next) free_slots_.push_back(slots_->at(next));
  for (; free_bounces_.size() < bounces; next += kSlotsPerBounce) {
    free_bounces_.push_back(slots_->at(next));
  }
  if (shared_receives_ > 0) make_receive_queue(next);
}

// If the NIC refuses, each path gets a receive queue of its own.
void SharedQueues::make_receive_queue(size_t first) {
  ibv_srq_init_attr wanted{.attr = {.max_wr = uint32_t(shared_receives_), .max_sge = 1}};
  receives_ = {verbs().ibv_create_srq(device_->domain(), &wanted), {verbs().ibv_destroy_srq}};
  for (size_t index = 0; receives_ && index < shared_receives_; ++index) {
    if (post_shared(slots_->at(first + index)) != 0) receives_.reset();
  }
  if (!receives_) shared_receives_ = 0;
}

int SharedQueues::post_shared(std::byte* slot) {
  return post_receive(slot, key(), Completion::kReceivedShared, ibv_post_srq_recv, receives_.get());
}

size_t SharedQueues::queue_pair_count() {
  std::lock_guard lock(mutex_);
  return members_.size();
}

// Not every driver can resize a completion queue, so another is added when those are full.
ibv_cq* SharedQueues::join(Member& member, int port, size_t room) {
  std::lock_guard lock(mutex_);
  const std::string cannot = "cannot make a queue on " + device_->name();
  if (!error_.empty()) throw Failure{Code::kUnavailable, cannot + ": " + error_};
  auto found = std::ranges::find_if(completions_, [&](auto& each) { return each.room >= room; });
  if (found == completions_.end()) {
    const size_t size =
        std::min(std::max(kCompletionEntries - shared_receives_, room), largest_room());
    ibv_cq* queue = verbs().ibv_create_cq(device_->context(), size + shared_receives_, nullptr,
                                          events_.get(), 0);
    found = completions_.insert(found, {own(queue, verbs().ibv_destroy_cq, cannot), size});
  }
  found->room -= room;
  ++found->members;
  member.port = port;
  member.room = room;
  member.completions = &*found;
  return found->queue.get();
}

void SharedQueues::add_queue_pair(Member& member, uint32_t number) {
  std::lock_guard lock(mutex_);
  members_[number] = &member;
}

int SharedQueues::receive_on(Member& member, ibv_qp* queue, const Slots& slots, size_t first,
                             size_t count) {
  std::lock_guard lock(mutex_);
  member.receiver = queue;
  member.key = slots.key();
  int error = 0;
  for (size_t index = first; index < first + count && error == 0; ++index) {
    error = post_receive(slots.at(index), member.key, Completion::kReceived, ibv_post_recv, queue);
  }
  return error;
}

void SharedQueues::set_waker(Member& member, std::shared_ptr<Waker> waker) {
  std::lock_guard lock(mutex_);
  member.waker = std::move(waker);
}

void SharedQueues::remove_queue_pair(uint32_t number) {
  std::lock_guard lock(mutex_);
  members_.erase(number);
}

void SharedQueues::leave(Member& member) {
  // Destroying a queue waits for the watcher to acknowledge its events, so it follows the unlock.
  std::list<CompletionQueue> unused;
  std::lock_guard lock(mutex_);
  CompletionQueue* completions = std::exchange(member.completions, nullptr);
  if (!completions) return;
  dispatch();
  completions->room += member.room;
  if (--completions->members > 0) return;
  unused.splice(unused.end(), completions_,
                std::ranges::find(completions_, size_t{0}, &CompletionQueue::members));
}

void SharedQueues::collect(Member& member, std::vector<Completion>& into, std::string& error) {
  std::lock_guard lock(mutex_);
  was_polled_ |= member.waker && !member.waker->is_asleep();
  dispatch();
  into.swap(member.pending);
  if (!member.error.empty() && error.empty()) error = member.error;
}

void SharedQueues::request_event() {
  std::lock_guard lock(mutex_);
  was_polled_ = false;
  arm();
  dispatch();
}

void SharedQueues::arm() {
  for (CompletionQueue& each : completions_) {
    if (std::exchange(each.is_armed, true)) continue;
    if (const int error = ibv_req_notify_cq(each.queue.get(), 0)) {
      break_all("cannot ask for an event (" + describe_errno(error) + ")");
    }
  }
}

// Takes all that was in the queues at the start, since the last may be a peer's final packet. The
// limit keeps a flood from holding the thread.
void SharedQueues::dispatch() {
  std::array<ibv_wc, 32> batch;
  for (const CompletionQueue& each : completions_) {
    for (int left = each.queue->cqe; left > 0; left -= batch.size()) {
      const int count = ibv_poll_cq(each.queue.get(), batch.size(), batch.data());
      if (count < 0) break_all("its completion queue cannot be read");
      for (int index = 0; index < count; ++index) deliver(batch[index]);
      if (count < int(batch.size())) break;
    }
  }
}

void SharedQueues::deliver(const ibv_wc& completion) {
  const auto kind = static_cast<Completion::Kind>(completion.wr_id % Slots::kBytes);
  auto* slot = reinterpret_cast<std::byte*>(completion.wr_id - kind);
  const bool is_success = completion.status == IBV_WC_SUCCESS;
  const bool is_packet = kind == Completion::kReceived || kind == Completion::kReceivedShared;
  int error = 0;
  if (Member* member = member_of(completion.qp_num)) {
    if (!is_success) fail(*member, describe_status(completion));
    if (!is_packet) {
      member->pending.push_back({kind, is_success, uint32_t(completion.wr_id / Slots::kBytes)});
    } else if (member->pending.size() >= kMaxPending) {
      fail(*member, "the peer sends more than its window");
    } else if (is_success) {
      pool::String packet(reinterpret_cast<const char*>(slot), completion.byte_len);
      member->pending.push_back({Completion::kReceived, true, 0, std::move(packet)});
    }
    if (kind == Completion::kReceived && is_success) {
      error = post_receive(slot, member->key, kind, ibv_post_recv, member->receiver);
      if (error) fail(*member, "cannot post a receive (" + describe_errno(error) + ")");
    }
    if (member->waker) member->waker->wake();
  }
  if (kind == Completion::kReceivedShared && (error = post_shared(slot))) {
    break_all("cannot post a receive (" + describe_errno(error) + ")");
  }
}

SharedQueues::Member* SharedQueues::member_of(uint32_t number) const {
  const auto found = members_.find(number);
  return found == members_.end() ? nullptr : found->second;
}

void SharedQueues::fail(Member& member, const std::string& reason) {
  if (!member.error.empty()) return;
  member.error = reason;
  if (member.waker) member.waker->wake();
}

void SharedQueues::break_all(const std::string& reason) {
  if (!error_.empty()) return;
  error_ = reason;
  for (const auto& [number, member] : members_) fail(*member, reason);
}

bool SharedQueues::is_broken() {
  std::lock_guard lock(mutex_);
  return !error_.empty();
}

bool SharedQueues::may_hold_receive(const Member& member, Duration waited) {
  std::lock_guard lock(mutex_);
  if (!receives_ || member.has_last_wqe) return false;
  if (!reports_last_wqe_ && waited > kLastWqeTimeout) reports_last_wqe_ = false;
  return reports_last_wqe_.value_or(true);
}

std::byte* SharedQueues::borrow_slot(size_t held) {
  std::lock_guard lock(mutex_);
  if (free_slots_.size() <= held) return nullptr;
  std::byte* slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

void SharedQueues::return_slot(std::byte* slot) {
  std::lock_guard lock(mutex_);
  free_slots_.push_back(slot);
}

std::byte* SharedQueues::borrow_bounce() {
  std::lock_guard lock(mutex_);
  if (free_bounces_.empty()) return nullptr;
  std::byte* bounce = free_bounces_.back();
  free_bounces_.pop_back();
  return bounce;
}

void SharedQueues::return_bounce(std::byte* bounce) {
  std::lock_guard lock(mutex_);
  free_bounces_.push_back(bounce);
}

// While a channel polls, it serves the others too, and an interrupt for each completion would only
// slow it down.
bool SharedQueues::on_wake() {
  std::lock_guard lock(mutex_);
  ibv_cq* queue;
  void* context;
  while (verbs().ibv_get_cq_event(events_.get(), &queue, &context) == 0) {
    verbs().ibv_ack_cq_events(queue, 1);
    for (CompletionQueue& each : completions_) each.is_armed &= each.queue.get() != queue;
  }
  if (!std::exchange(was_polled_, false)) arm();
  dispatch();
  return !std::ranges::all_of(completions_, &CompletionQueue::is_armed);
}

void SharedQueues::on_async_event(const ibv_async_event& event) {
  const std::string what =
      std::string("the NIC reports \"") + verbs().ibv_event_type_str(event.event_type) + '"';
  std::lock_guard lock(mutex_);
  switch (event.event_type) {
    case IBV_EVENT_DEVICE_FATAL:
      return break_all(what);
    case IBV_EVENT_SRQ_ERR:
      if (event.element.srq == receives_.get()) break_all(what);
      return;
    case IBV_EVENT_CQ_ERR:
      for (const CompletionQueue& each : completions_) {
        if (each.queue.get() == event.element.cq) break_all(what);
      }
      return;
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      reports_last_wqe_ = true;
      [[fallthrough]];
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      // A completion's status says more, so it goes first.
      dispatch();
      if (Member* member = member_of(event.element.qp->qp_num)) {
        member->has_last_wqe |= event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED;
        fail(*member, what);
      }
      return;
    default:
      return;
  }
}

void SharedQueues::on_gone() {
  std::lock_guard lock(mutex_);
  break_all("the NIC has been removed or reset");
}

void SharedQueues::check_ports() {
  std::set<int> ports;
  std::unique_lock lock(mutex_);
  for (const auto& [number, member] : members_) ports.insert(member->port);
  for (const int port : ports) {
    lock.unlock();  // The query goes to the NIC's firmware.
    const std::string trouble = port_trouble(*device_, port);
    lock.lock();
    if (trouble.empty()) continue;
    for (const auto& [number, member] : members_) {
      if (member->port == port) fail(*member, trouble);
    }
  }
}

}  // namespace ranklink
