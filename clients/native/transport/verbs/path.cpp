#include "transport/verbs/path.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstring>

namespace ranklink {
namespace {

struct QueueShape {
  size_t depth;
  uint32_t inline_bytes;
  size_t receives;  // Only on a NIC that has no shared receive queue.
};
// On mlx5 a large send queue locks 256 KiB, and a small one 32 KiB. So only a NIC's first queue
// pairs are large.
constexpr QueueShape kLargeQueue{320, 192, 40}, kSmallQueue{63, 72, 8};
constexpr size_t kLargeQueues = 16;
constexpr size_t kMinDepth = 8;
constexpr size_t kMaxPacketDepth = 40;
// A driver may grant more than it was asked for.
constexpr uint32_t kMaxInlineBytes = 256;
// A NIC that has hung flushes nothing. Destroying its queue pairs still stops it.
constexpr Duration kDrainTimeout = 100ms;

std::string gid_text(const GidBytes& gid) {
  char text[INET6_ADDRSTRLEN];
  return inet_ntop(AF_INET6, gid.data(), text, sizeof text);
}

}  // namespace

Path::Path(const PathSettings& settings)
    : settings_(settings),
      device_(Device::open(settings.device)),
      addressing_(settings, device_),
      largest_message_(device_->port(settings.port).max_msg_sz),
      shared_(SharedQueues::of(device_)) {
  try {
    make_queues();
  } catch (...) {
    close();
    throw;
  }
}

Path::~Path() {
  drain([](const Completion&) {});
}

void Path::make_queues() {
  const std::string cannot = "cannot make a queue on " + settings_.device;
  const bool is_large = shared_->queue_pair_count() + settings_.queue_pairs <= kLargeQueues;
  const QueueShape shape = is_large ? kLargeQueue : kSmallQueue;
  const size_t deepest = device_->attributes().max_qp_wr, most = shared_->largest_room();
  const size_t receives =
      shared_->receive_queue() ? 0 : std::min({shape.receives, deepest, most / 2});
  const size_t count = std::min<size_t>(settings_.queue_pairs, (most - receives) / kMinDepth);
  if (count == 0 || deepest < kMinDepth || largest_message_ < Slots::kBytes) {
    throw Failure{Code::kUnavailable,
                  cannot + ": it needs " + std::to_string(kMinDepth) +
                      " work requests and completions, and messages of 4096 bytes; see max_qp_wr, "
                      "max_cqe and max_msg_sz in `ibv_devinfo -v`"};
  }
  depth_ = std::min({shape.depth, deepest, (most - receives) / count});
  largest_inline_ = shape.inline_bytes;
  slots_.emplace(device_, 1 + receives);
  // In a flush, even unsignalled work gives a completion.
  ibv_cq* completions = shared_->join(member_, settings_.port, count * depth_ + receives);
  while (queues_.size() < count) {
    queues_.push_back(own(make_queue(completions, receives), verbs().ibv_destroy_qp, cannot));
    shared_->add_queue_pair(member_, queues_.back()->qp_num);
    if ((errno = addressing_.initialize(queues_.back().get()))) throw verbs_failure(cannot);
  }
  if (receives && (errno = shared_->receive_on(member_, queues_[0].get(), *slots_, 1, receives))) {
    throw verbs_failure(cannot);
  }
}

// No verb reports a NIC's inline limit, or how deep a queue with inline data may be. Some drivers
// refuse too much and others grant less, so this asks for less until one is made.
ibv_qp* Path::make_queue(ibv_cq* completions, size_t receives) {
  const bool is_first = queues_.empty();
  ibv_srq* shared = is_first ? shared_->receive_queue() : nullptr;
  for (; depth_ >= kMinDepth; depth_ /= 2) {
    for (const uint32_t inline_bytes : {largest_inline_, 64u, 32u, 0u}) {
      if (inline_bytes > largest_inline_) continue;
      ibv_qp_init_attr wanted{.send_cq = completions,
                              .recv_cq = completions,
                              .srq = shared,
                              .cap = {.max_send_wr = uint32_t(depth_),
                                      .max_recv_wr = uint32_t(is_first ? receives : 1),
                                      .max_send_sge = 1,
                                      .max_recv_sge = shared ? 0u : 1u,
                                      .max_inline_data = inline_bytes},
                              .qp_type = IBV_QPT_RC};
      if (ibv_qp* queue = verbs().ibv_create_qp(device_->domain(), &wanted)) {
        largest_inline_ =
            std::min(wanted.cap.max_inline_data, is_first ? kMaxInlineBytes : largest_inline_);
        return queue;
      }
    }
  }
  return nullptr;
}

size_t Path::packet_depth() const { return std::min(kMaxPacketDepth, depth_ / 3); }

// A port that has been down may have the GID at another index.
std::shared_ptr<Path> Path::renewed() const {
  const std::string trouble = port_trouble(*device_, settings_.port);
  if (!trouble.empty()) throw Failure{Code::kUnavailable, trouble};
  PathSettings settings = settings_;
  settings.gid_index = addressing_.current_gid_index();
  return std::make_shared<Path>(settings);
}

QueueAddress Path::address() const {
  QueueAddress address = addressing_.address();
  for (const auto& queue : queues_) address.numbers.push_back(queue->qp_num);
  return address;
}

void Path::connect(const QueueAddress& peer) {
  if (peer.numbers.empty()) return fail("the peer has no queue pair");
  peer_gid_ = peer.gid;
  can_read_ = peer.reads > 0 && device_->attributes().max_qp_init_rd_atom > 0;
  for (; queues_.size() > peer.numbers.size(); queues_.pop_back()) {
    shared_->remove_queue_pair(queues_.back()->qp_num);
  }
  for (size_t index = 0; index < queues_.size() && !has_failed(); ++index) {
    fail(addressing_.connect(queues_[index].get(), peer, peer.numbers[index]));
    is_connected_ |= !has_failed();
  }
}

void Path::fail(const std::string& reason) {
  if (reason_.empty()) reason_ = reason;
}

std::string Path::error() const {
  std::string text = "RDMA on " + settings_.device + " port " + std::to_string(settings_.port) +
                     " failed: " + reason_ + ", from GID " + gid_text(addressing_.address().gid);
  if (peer_gid_) text += " to " + gid_text(*peer_gid_);
  if (!settings_.peer_node.empty()) text += " on node " + settings_.peer_node;
  return text;
}

void Path::refuse_access() {
  if (fork_depth_ != fork_depth() || std::exchange(refuses_access_, true)) return;
  ibv_qp_attr state{.qp_state = IBV_QPS_RTS, .qp_access_flags = 0};
  for (const auto& queue : queues_) {
    if (verbs().ibv_modify_qp(queue.get(), &state, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS) != 0) {
      fail("cannot end the peer's access");
    }
  }
}

void Path::set_waker(std::shared_ptr<Waker> waker) {
  shared_->set_waker(member_, std::move(waker));
}

std::shared_ptr<Path::Bounce> Path::bounce() {
  if (auto bounce = bounce_.lock()) return bounce;
  std::byte* memory = shared_->borrow_bounce();
  if (!memory) return nullptr;
  const std::shared_ptr<Bounce> bounce(
      new Bounce{host_buffer(memory, kBounceBytes), shared_->key()},
      [shared = shared_, memory, depth = fork_depth_](Bounce* unused) mutable {
        if (depth == fork_depth()) shared->return_bounce(memory);
        shared.reset();  // The weak pointer keeps this function alive.
        delete unused;
      });
  bounce_ = bounce;
  return bounce;
}

ibv_sge Path::scratch() const {
  return {reinterpret_cast<uint64_t>(shared_->scratch()), 1, shared_->key()};
}

bool Path::send(const PacketHeader& header, std::string_view payload) {
  if (has_failed() || in_flight_.size() >= packet_depth()) return false;
  const uint32_t size = sizeof header + payload.size();
  const bool is_inline = size <= largest_inline_;
  std::byte* slot = is_inline                             ? nullptr
                    : std::exchange(is_slot_free_, false) ? slots_->at(0)
                                                          : shared_->borrow_slot(in_flight_.size());
  if (!slot && !is_inline) return false;
  std::byte on_stack[kMaxInlineBytes];
  std::byte* bytes = is_inline ? on_stack : slot;
  std::memcpy(bytes, &header, sizeof header);
  payload.copy(reinterpret_cast<char*>(bytes + sizeof header), payload.size());
  ibv_sge piece{reinterpret_cast<uint64_t>(bytes), size,
                slot == slots_->at(0) ? slots_->key() : shared_->key()};
  ibv_send_wr work{.wr_id = Completion::id(Completion::kSent),
                   .sg_list = &piece,
                   .num_sge = 1,
                   .opcode = IBV_WR_SEND,
                   .send_flags = IBV_SEND_SIGNALED | (is_inline ? unsigned{IBV_SEND_INLINE} : 0)};
  in_flight_.push_back(slot);
  post(0, work, "cannot post a send");
  return true;
}

void Path::post_chain(uint32_t queue, std::span<ibv_send_wr> chain) {
  for (ibv_send_wr& work : chain) {
    work.wr_id = Completion::id(Completion::kUnsignalled);
    work.next = &work + 1;
  }
  chain.back().wr_id = Completion::id(Completion::kChain, queue);
  chain.back().next = nullptr;
  chain.back().send_flags |= IBV_SEND_SIGNALED;
  post(queue, chain.front(), "cannot post a transfer");
}

void Path::probe() {
  if (!is_idle()) return;
  ibv_send_wr work{.wr_id = Completion::id(Completion::kProbe),
                   .opcode = IBV_WR_RDMA_WRITE,
                   .send_flags = IBV_SEND_SIGNALED};
  for (uint32_t queue = 0; queue < queues_.size(); ++queue)
    post(queue, work, "cannot post a probe");
}

void Path::post(uint32_t queue, ibv_send_wr& first, const char* what) {
  if (has_failed()) return;
  ibv_send_wr* refused;
  const int error = ibv_post_send(queues_[queue].get(), &first, &refused);
  if (error != 0) return fail(what + (" (" + describe_errno(error) + ")"));
  ++signalled_;
}

// Returns whether the work was done. A chain is not, if any work before its end has failed.
bool Path::account(const Completion& completion) {
  if (completion.kind == Completion::kReceived) return true;
  has_failed_work_ |= !completion.is_success;
  if (completion.kind != Completion::kUnsignalled) signalled_ -= signalled_ > 0;
  if (has_failed_work_) return false;
  if (completion.kind == Completion::kSent) release_oldest_slot();
  return true;
}

void Path::release_oldest_slot() {
  std::byte* slot = in_flight_.front();
  in_flight_.pop_front();
  if (slot == slots_->at(0)) {
    is_slot_free_ = true;
  } else if (slot) {
    shared_->return_slot(slot);
  }
}

bool Path::stop() {
  if (!shared_ || fork_depth_ != fork_depth()) return false;
  fail("it was closed");
  ibv_qp_attr state{.qp_state = IBV_QPS_ERR};
  for (const auto& queue : queues_) verbs().ibv_modify_qp(queue.get(), &state, IBV_QP_STATE);
  return true;
}

bool Path::is_flushing(Duration waited) {
  if (!is_connected_ || waited > kDrainTimeout || shared_->is_broken()) return false;
  return signalled_ > 0 || shared_->may_hold_receive(member_, waited);
}

void Path::close() {
  for (const auto& queue : queues_) shared_->remove_queue_pair(queue->qp_num);
  queues_.clear();
  while (!in_flight_.empty()) release_oldest_slot();
  shared_->leave(member_);
  slots_.reset();
  shared_.reset();
}

std::shared_ptr<RdmaPath> make_path(const PathSettings& settings) {
  return std::make_shared<Path>(settings);
}

}  // namespace ranklink
