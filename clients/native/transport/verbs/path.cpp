#include "transport/verbs/path.h"

#include <algorithm>

namespace ranklink {
namespace {

constexpr size_t kQueueDepth = Path::kPacketDepth + Path::kOneSidedDepth;
constexpr uint32_t kInlineBytes = 192;

uint64_t work_id(Path::Completion::Kind kind, uint32_t index = 0) {
  return uint64_t{index} << 32 | kind;
}

}  // namespace

Path::Path(const PathSettings& settings)
    : settings_(settings),
      device_(Device::open(settings.device)),
      port_(device_->port(settings.port)),
      addressing_(settings, device_) {
  const Library& api = verbs();
  ibv_context* context = device_->context();
  const std::string cannot = "cannot make a queue on " + settings.device;
  registration_.emplace(device_, host_buffer(memory_.get(), kBytes), IBV_ACCESS_LOCAL_WRITE);
  events_ = own(api.ibv_create_comp_channel(context), api.ibv_destroy_comp_channel, cannot);
  make_nonblocking(fd());
  // In a flush, even unsignalled work gives a completion.
  const int room = settings.queue_pairs * kQueueDepth + kReceiveSlots;
  completions_ =
      own(api.ibv_create_cq(context, room, nullptr, events_.get(), 0), api.ibv_destroy_cq, cannot);
  for (int index = 0; index < settings.queue_pairs; ++index) {
    queues_.push_back(own(make_queue(index == 0), api.ibv_destroy_qp, cannot));
    if ((errno = addressing_.initialize(queues_.back().get()))) throw verbs_failure(cannot);
  }
  for (uint32_t slot = 0; slot < kReceiveSlots; ++slot) receive_into(slot);
}

ibv_qp* Path::make_queue(bool takes_packets) {
  // No verb reports a NIC's inline limit, so a refusal is the only way to learn it.
  for (const uint32_t inline_bytes : {kInlineBytes, 0u}) {
    ibv_qp_init_attr wanted{.send_cq = completions_.get(),
                            .recv_cq = completions_.get(),
                            .cap = {.max_send_wr = kQueueDepth,
                                    .max_recv_wr = uint32_t(takes_packets ? kReceiveSlots : 1),
                                    .max_send_sge = 1,
                                    .max_recv_sge = 1,
                                    .max_inline_data = inline_bytes},
                            .qp_type = IBV_QPT_RC};
    if (ibv_qp* queue = verbs().ibv_create_qp(device_->domain(), &wanted)) {
      largest_inline_ = inline_bytes;
      return queue;
    }
  }
  return nullptr;
}

QueueAddress Path::address() const {
  QueueAddress address = addressing_.address();
  for (const auto& queue : queues_) address.numbers.push_back(queue->qp_num);
  return address;
}

void Path::connect(const QueueAddress& peer) {
  if (peer.numbers.empty()) return fail("the peer has no queue pair");
  queues_.resize(std::min(queues_.size(), peer.numbers.size()));
  for (size_t index = 0; index < queues_.size() && error_.empty(); ++index) {
    const std::string error = addressing_.connect(queues_[index].get(), peer, peer.numbers[index]);
    if (!error.empty()) fail(error);
  }
}

void Path::fail(const std::string& reason) {
  if (!error_.empty()) return;
  error_ = "RDMA on " + settings_.device + " port " + std::to_string(settings_.port) +
           " failed: " + reason;
}

void Path::check_port() {
  try {
    if (signalled_ > 0 && device_->port(settings_.port).state == IBV_PORT_DOWN) fail("it is down");
  } catch (const Failure& failure) {
    fail(failure.text);
  }
}

void Path::check(int error, const char* what) {
  if (error != 0) fail(what + (" (" + describe_errno(error) + ")"));
}

void Path::send(size_t slot, uint32_t bytes) {
  if (!error_.empty()) return;
  ibv_sge piece{reinterpret_cast<uint64_t>(send_slot(slot)), bytes, local_key()};
  ibv_send_wr work{.wr_id = work_id(Completion::kSent),
                   .sg_list = &piece,
                   .num_sge = 1,
                   .opcode = IBV_WR_SEND,
                   .send_flags = IBV_SEND_SIGNALED};
  if (bytes <= largest_inline_) work.send_flags |= IBV_SEND_INLINE;
  ibv_send_wr* refused;
  check(ibv_post_send(queues_[0].get(), &work, &refused), "cannot post a send");
  ++packets_in_flight_;
  signalled_ += error_.empty();
}

void Path::receive_into(uint32_t slot) {
  if (!error_.empty()) return;
  ibv_sge piece{reinterpret_cast<uint64_t>(receive_slot(slot)), kSlotBytes, local_key()};
  ibv_recv_wr work{.wr_id = work_id(Completion::kReceived, slot), .sg_list = &piece, .num_sge = 1};
  ibv_recv_wr* refused;
  check(ibv_post_recv(queues_[0].get(), &work, &refused), "cannot post a receive");
}

void Path::post_chain(uint32_t queue, std::span<ibv_send_wr> chain) {
  if (!error_.empty()) return;
  for (ibv_send_wr& work : chain) {
    work.wr_id = work_id(Completion::kUnsignalled);
    work.next = &work + 1;
  }
  chain.back().wr_id = work_id(Completion::kChain, queue);
  chain.back().next = nullptr;
  chain.back().send_flags |= IBV_SEND_SIGNALED;
  ibv_send_wr* refused;
  check(ibv_post_send(queues_[queue].get(), chain.data(), &refused), "cannot post a transfer");
  signalled_ += error_.empty();
}

size_t Path::take(std::span<ibv_wc> batch) {
  const int count = ibv_poll_cq(completions_.get(), batch.size(), batch.data());
  if (count < 0) fail("its completion queue cannot be read");
  return std::max(count, 0);
}

std::optional<Path::Completion> Path::account(const ibv_wc& completion) {
  const auto kind = static_cast<Completion::Kind>(completion.wr_id & UINT32_MAX);
  signalled_ -= signalled_ > 0 && (kind == Completion::kSent || kind == Completion::kChain);
  if (completion.status != IBV_WC_SUCCESS) {
    fail(verbs().ibv_wc_status_str(completion.status));
    return std::nullopt;
  }
  packets_in_flight_ -= kind == Completion::kSent;
  return Completion{kind, static_cast<uint32_t>(completion.wr_id >> 32), completion.byte_len};
}

void Path::request_event() {
  check(ibv_req_notify_cq(completions_.get(), 0), "cannot ask for an event");
}

void Path::clear_events() {
  ibv_cq* queue;
  void* context;
  if (verbs().ibv_get_cq_event(events_.get(), &queue, &context) == 0) {
    verbs().ibv_ack_cq_events(queue, 1);
  }
}

bool Path::stop() {
  if (queues_.empty() || depth_ != fork_depth()) return false;
  fail("it was closed");
  ibv_qp_attr state{.qp_state = IBV_QPS_ERR};
  for (const auto& queue : queues_) verbs().ibv_modify_qp(queue.get(), &state, IBV_QP_STATE);
  return true;
}

void Path::close() {
  queues_.clear();
  completions_.reset();
  events_.reset();
  registration_.reset();
}

std::shared_ptr<RdmaPath> make_path(const PathSettings& settings) {
  return std::make_shared<Path>(settings);
}

}  // namespace ranklink
