// Queues that hold exactly what was asked for, and free a slot only when its completion is polled.
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <span>
#include <thread>
#include <vector>

#include "shim.h"

namespace shim {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A failed completion has no opcode, so the top of its id says what kind of work it was.
constexpr uint64_t kSendId = uint64_t{0x5348} << 48, kLateId = uint64_t{0x5349} << 48;
constexpr uint64_t kNumberMask = (uint64_t{1} << 48) - 1;
// A late write is an empty write, which completes, and then the real one. Both need room.
constexpr int kRoomForLateWrites = 4;

struct LateWrite {
  std::vector<char> bytes;
  ibv_mr* region;
  ibv_send_wr work;
  Clock::time_point due;
};

struct Queue {
  ibv_qp* real;
  ibv_qp_cap limits;
  long partition = 0;
  uint64_t retired = 0;
  std::deque<uint64_t> sends;  // The program's ids, from number `retired` on.
  uint32_t receives = 0;
  bool has_failed = false;
  std::deque<LateWrite> held, released;
};

struct Completions {
  size_t room;
  std::deque<ibv_wc> waiting;
  bool has_overrun = false;
};

struct SharedQueue {
  ibv_srq_attr limits;
  uint32_t receives = 0;
};

ibv_context_ops real_ops;
auto& queues = *new std::map<std::pair<const ibv_context*, uint32_t>, Queue>;
auto& completions = *new std::map<ibv_cq*, Completions>;
auto& shared_queues = *new std::map<ibv_srq*, SharedQueue>;

Queue& queue_of(const ibv_qp* real) { return queues.at({real->context, real->qp_num}); }

bool exceeds(const ibv_context* context, const char* limit, long wanted) {
  return wanted > setting(context, limit, INT32_MAX);
}

void stop(Queue& queue) {
  ibv_qp_attr state{.qp_state = IBV_QPS_ERR};
  REAL(ibv_modify_qp)(queue.real, &state, IBV_QP_STATE);
}

void drop_first(std::deque<LateWrite>& writes) {
  REAL(ibv_dereg_mr)(writes.front().region);
  writes.pop_front();
}

// Moves Soft-RoCE's completions to the shim's queue.
Completions& gather(ibv_cq* real) {
  Completions& into = completions.at(real);
  for (ibv_wc done; real_ops.poll_cq(real, 1, &done) > 0;) {
    const auto found = queues.find({real->context, done.qp_num});
    if (found == queues.end()) continue;
    if ((done.wr_id & ~kNumberMask) == kLateId) {
      drop_first(found->second.released);
    } else {
      into.waiting.push_back(done);
    }
  }
  into.has_overrun |= into.waiting.size() > into.room;
  return into;
}

void release(Queue& queue, Clock::time_point until = Clock::time_point::max()) {
  while (!queue.held.empty() && queue.held.front().due <= until) {
    LateWrite& write = queue.released.emplace_back(std::move(queue.held.front()));
    queue.held.pop_front();
    ibv_sge piece{uintptr_t(write.bytes.data()), uint32_t(write.bytes.size()), write.region->lkey};
    ibv_send_wr work{.wr_id = kLateId,
                     .sg_list = &piece,
                     .num_sge = 1,
                     .opcode = IBV_WR_RDMA_WRITE,
                     .send_flags = IBV_SEND_SIGNALED,
                     .wr = write.work.wr};
    ibv_send_wr* refused;
    real_ops.post_send(queue.real, &work, &refused);
  }
}

// A write that has completed has reached the other NIC, so it outlives its queue pair.
void land_late_writes(Queue& queue) {
  release(queue);
  const auto deadline = Clock::now() + 2s;
  while (!queue.released.empty() && Clock::now() < deadline) gather(queue.real->send_cq);
}

void release_when_due() {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  for (;; std::this_thread::sleep_for(20ms)) {
    const Locked locked;
    for (auto& [key, queue] : queues) release(queue, Clock::now());
  }
}

void hold(Queue& queue, ibv_send_wr& work, std::chrono::milliseconds delay) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(release_when_due).detach(); });
  if (queue.held.size() == queue.limits.max_send_wr) release(queue, queue.held.front().due);
  LateWrite& write = queue.held.emplace_back(LateWrite{.work = work, .due = Clock::now() + delay});
  for (const ibv_sge& piece : std::span(work.sg_list, work.num_sge)) {
    const char* start = reinterpret_cast<const char*>(piece.addr);
    write.bytes.insert(write.bytes.end(), start, start + piece.length);
  }
  write.region = REAL(ibv_reg_mr)(queue.real->pd, write.bytes.data(), write.bytes.size(), 0);
  work.num_sge = 0;
  count(queue.real->context, "late_writes");
}

int post_one_send(Queue& queue, ibv_send_wr work) {
  if (uint32_t(work.num_sge) > queue.limits.max_send_sge) return EINVAL;
  if (queue.sends.size() == queue.limits.max_send_wr) return ENOMEM;
  uint64_t bytes = 0;
  for (const ibv_sge& piece : std::span(work.sg_list, work.num_sge)) {
    if (piece.length == 0) return EINVAL;  // A NIC would take it for 2 GiB.
    bytes += piece.length;
  }
  if (work.send_flags & IBV_SEND_INLINE &&
      (bytes > queue.limits.max_inline_data || work.opcode == IBV_WR_RDMA_READ)) {
    return EINVAL;
  }
  if (work.opcode == IBV_WR_SEND) count(queue.real->context, "sent_bytes", bytes);
  if (work.opcode == IBV_WR_RDMA_WRITE && bytes == 0) count(queue.real->context, "empty_writes");
  // Nothing but a write may pass a write on its queue pair.
  const long delay = setting(queue.real->context, "late_ms");
  if (work.opcode != IBV_WR_RDMA_WRITE || !delay) {
    release(queue);
  } else if (bytes > 0) {
    hold(queue, work, delay * 1ms);
  }
  queue.sends.push_back(work.wr_id);
  work.wr_id = kSendId + queue.retired + queue.sends.size() - 1;
  work.next = nullptr;
  ibv_send_wr* refused;
  const int error = real_ops.post_send(queue.real, &work, &refused);
  if (error) queue.sends.pop_back();
  return error;
}

// Posts a list one by one, up to the first that is refused.
template <class Work, class Post>
int post_each(const ibv_context* context, const char* call, Work* work, Work** refused, Post post) {
  const Locked locked;
  int error = enter(context, call);
  while (work && !error && !(error = post(*work))) work = work->next;
  if (error) *refused = work;
  return error;
}

int post_send(ibv_qp* real, ibv_send_wr* list, ibv_send_wr** refused) {
  return post_each(real->context, "ibv_post_send", list, refused,
                   [&](const ibv_send_wr& work) { return post_one_send(queue_of(real), work); });
}

int post_recv(ibv_qp* real, ibv_recv_wr* list, ibv_recv_wr** refused) {
  return post_each(real->context, "ibv_post_recv", list, refused, [&](ibv_recv_wr work) {
    Queue& queue = queue_of(real);
    if (real->srq || uint32_t(work.num_sge) > queue.limits.max_recv_sge) return EINVAL;
    if (queue.receives == queue.limits.max_recv_wr) return ENOMEM;
    ++queue.receives;
    work.next = nullptr;
    return real_ops.post_recv(real, &work, refused);
  });
}

int post_srq_recv(ibv_srq* real, ibv_recv_wr* list, ibv_recv_wr** refused) {
  return post_each(real->context, "ibv_post_srq_recv", list, refused, [&](ibv_recv_wr work) {
    SharedQueue& queue = shared_queues.at(real);
    if (uint32_t(work.num_sge) > queue.limits.max_sge) return EINVAL;
    if (queue.receives == queue.limits.max_wr) return ENOMEM;
    ++queue.receives;
    work.next = nullptr;
    return real_ops.post_srq_recv(real, &work, refused);
  });
}

// Frees the slots that a completion stands for, and gives it the program's id again.
void retire(Queue& queue, ibv_wc& done) {
  const ibv_context* context = queue.real->context;
  if ((done.wr_id & ~kNumberMask) != kSendId) {
    --(queue.real->srq ? shared_queues.at(queue.real->srq).receives : queue.receives);
  } else {
    for (const uint64_t last = done.wr_id & kNumberMask; queue.retired <= last; ++queue.retired) {
      done.wr_id = queue.sends.front();
      queue.sends.pop_front();
    }
    if (queue.has_failed) {
      done.status = IBV_WC_WR_FLUSH_ERR;
    } else if (const int status = take_fault(context, "completion")) {
      done.status = static_cast<ibv_wc_status>(status);
      queue.has_failed = true;
      stop(queue);
    }
  }
  if (done.status == IBV_WC_SUCCESS) return;
  // The other fields of a failed completion are undefined.
  done = {.wr_id = done.wr_id,
          .status = done.status,
          .opcode = static_cast<ibv_wc_opcode>(0xff),
          .vendor_err = uint32_t(setting(context, "vendor_err")),
          .byte_len = UINT32_MAX,
          .qp_num = done.qp_num};
}

int poll_cq(ibv_cq* real, int room, ibv_wc* into) {
  const Locked locked;
  if (enter(real->context, "ibv_poll_cq")) return -1;
  Completions& from = gather(real);
  if (from.has_overrun) return -1;
  if (setting(real->context, "dead")) return 0;
  int taken = 0;
  for (; taken < room && !from.waiting.empty(); ++taken) {
    into[taken] = from.waiting.front();
    from.waiting.pop_front();
    retire(queues.at({real->context, into[taken].qp_num}), into[taken]);
  }
  return taken;
}

int req_notify_cq(ibv_cq* real, int solicited_only) {
  if (const int error = enter(real->context, "ibv_req_notify_cq")) return error;
  return real_ops.req_notify_cq(real, solicited_only);
}

// When a queue pair is reset or destroyed, providers take its completions out of their queues.
void forget_work(Queue& queue) {
  for (ibv_cq* real : {queue.real->send_cq, queue.real->recv_cq}) {
    std::erase_if(gather(real).waiting, [&](ibv_wc done) {
      if (done.qp_num != queue.real->qp_num) return false;
      if ((done.wr_id & ~kNumberMask) != kSendId) retire(queue, done);
      return true;
    });
  }
  while (!queue.released.empty()) drop_first(queue.released);
  queue = {queue.real, queue.limits};
}

int room_factor(const ibv_context* context) {
  return setting(context, "late_ms") ? kRoomForLateWrites : 1;
}

ibv_qp* create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  const ibv_context* context = domain->context;
  const Locked locked;
  if (enter(context, "ibv_create_qp")) return nullptr;
  ibv_qp_cap limits = wanted->cap;
  if (wanted->srq) limits.max_recv_wr = limits.max_recv_sge = 0;
  if (setting(context, "clamps_inline")) {
    limits.max_inline_data = std::min<long>(limits.max_inline_data, setting(context, "max_inline"));
  }
  if (exceeds(context, "max_inline", limits.max_inline_data) ||
      exceeds(context, "max_qp_wr", std::max(limits.max_send_wr, limits.max_recv_wr)) ||
      exceeds(context, "max_sge", std::max(limits.max_send_sge, limits.max_recv_sge))) {
    return refuse(EINVAL);
  }
  ibv_qp_init_attr roomy = *wanted;
  roomy.cap.max_send_wr *= room_factor(context);
  const KernelEvents kernel(domain->context);
  ibv_qp* real = REAL(ibv_create_qp)(domain, &roomy);
  if (!real) return nullptr;
  queues[{context, real->qp_num}] = {real, wanted->cap = limits};
  return real;
}

int modify_qp(ibv_qp* real, ibv_qp_attr* wanted, int mask) {
  const ibv_context* context = real->context;
  const Locked locked;
  if (const int error = enter(context, "ibv_modify_qp")) return error;
  Queue& queue = queue_of(real);
  ibv_qp_attr attributes = *wanted;
  const auto goes_to = [&](ibv_qp_state state) {
    return mask & IBV_QP_STATE && attributes.qp_state == state;
  };
  if (goes_to(IBV_QPS_RTR)) {
    if (const int error = enter(context, "rtr")) return error;
    if (setting(context, "dead")) return errno = ETIMEDOUT;
  }
  if ((mask & IBV_QP_MAX_DEST_RD_ATOMIC &&
       exceeds(context, "max_qp_rd_atom", attributes.max_dest_rd_atomic)) ||
      (mask & IBV_QP_MAX_QP_RD_ATOMIC &&
       exceeds(context, "max_qp_init_rd_atom", attributes.max_rd_atomic))) {
    return errno = EINVAL;
  }
  if (const int error = translate_address(real, attributes, mask, queue.partition)) {
    return errno = error;
  }
  if (goes_to(IBV_QPS_ERR) || goes_to(IBV_QPS_RESET)) land_late_writes(queue);
  const int error = REAL(ibv_modify_qp)(real, &attributes, mask);
  if (!error && goes_to(IBV_QPS_RESET)) forget_work(queue);
  return error;
}

int destroy_qp(ibv_qp* real) {
  {
    const Locked locked;
    if (const int error = enter(real->context, "ibv_destroy_qp")) return error;
    land_late_writes(queue_of(real));
    forget_work(queue_of(real));
    queues.erase({real->context, real->qp_num});
  }
  // This waits for the queue pair's events to be acknowledged, perhaps by another thread.
  return REAL(ibv_destroy_qp)(real);
}

// Soft-RoCE's own queue must not overrun before the shim's does.
int real_room(const ibv_context* context, int room) {
  constexpr int kLargest = 32767;
  return std::max(room, std::min(2 * room * room_factor(context), kLargest));
}

ibv_cq* create_cq(ibv_context* context, int room, void* owner, ibv_comp_channel* events,
                  int vector) {
  const Locked locked;
  if (enter(context, "ibv_create_cq")) return nullptr;
  if (exceeds(context, "max_cqe", room)) return refuse(EINVAL);
  const KernelEvents kernel(context);
  ibv_cq* real = REAL(ibv_create_cq)(context, real_room(context, room), owner, events, vector);
  if (real) completions[real] = {size_t(real->cqe = room)};
  return real;
}

int resize_cq(ibv_cq* real, int room) {
  const Locked locked;
  if (const int error = enter(real->context, "ibv_resize_cq")) return error;
  if (exceeds(real->context, "max_cqe", room)) return EINVAL;
  const int error = REAL(ibv_resize_cq)(real, real_room(real->context, room));
  if (!error) completions.at(real).room = real->cqe = room;
  return error;
}

ibv_srq* create_srq(ibv_pd* domain, ibv_srq_init_attr* wanted) {
  const ibv_context* context = domain->context;
  const Locked locked;
  if (enter(context, "ibv_create_srq")) return nullptr;
  if (exceeds(context, "max_srq", 1)) return refuse(EOPNOTSUPP);
  const ibv_srq_attr limits = wanted->attr;
  if (exceeds(context, "max_srq_wr", limits.max_wr) ||
      exceeds(context, "max_srq_sge", limits.max_sge)) {
    return refuse(EINVAL);
  }
  const KernelEvents kernel(domain->context);
  ibv_srq* real = REAL(ibv_create_srq)(domain, wanted);
  if (real) shared_queues[real] = {wanted->attr = limits};
  return real;
}

}  // namespace

void wrap_data_path(ibv_context* context) {
  real_ops = context->ops;
  context->ops.post_send = post_send;
  context->ops.post_recv = post_recv;
  context->ops.post_srq_recv = post_srq_recv;
  context->ops.poll_cq = poll_cq;
  context->ops.req_notify_cq = req_notify_cq;
}

void stop_queues(std::string_view device) {
  for (auto& [key, queue] : queues) {
    if (key.first->device->name == device) stop(queue);
  }
}

Wrappers queue_wrappers() {
  return {WRAP(ibv_create_qp, create_qp),   WRAP(ibv_modify_qp, modify_qp),
          WRAP(ibv_destroy_qp, destroy_qp), WRAP(ibv_create_cq, create_cq),
          WRAP(ibv_resize_cq, resize_cq),   WRAP(ibv_create_srq, create_srq)};
}

}  // namespace shim
