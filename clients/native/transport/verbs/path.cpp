#include "transport/verbs/path.h"

#include <algorithm>
#include <bit>
#include <random>

namespace ranklink {
namespace {

constexpr size_t kQueueDepth = Path::kPacketDepth + Path::kOneSidedDepth;
constexpr uint32_t kInlineBytes = 192;
constexpr int kMaxReads = 16;
constexpr uint32_t kPacketNumbers = 1 << 24;
constexpr uint8_t kHopLimit = 64;
// A receiver that has no buffer ready is asked again every 0.64 ms, for ever.
constexpr uint8_t kRnrTimer = 12;
constexpr uint8_t kRnrRetryForEver = 7;

uint64_t work_id(Path::Completion::Kind kind, uint32_t index = 0) {
  return uint64_t{index} << 32 | kind;
}

}  // namespace

Path::Path(const PathSettings& settings)
    : settings_(settings),
      device_(Device::open(settings.device)),
      port_(device_->port(settings.port)),
      first_packet_(std::random_device()() % kPacketNumbers) {
  const Library& api = verbs();
  ibv_context* context = device_->context();
  const std::string cannot = "cannot make a queue on " + settings.device;
  if (api.ibv_query_gid(context, settings.port, settings.gid_index, &gid_) != 0) {
    throw verbs_failure("cannot read a GID of " + settings.device);
  }
  registration_.emplace(device_, host_buffer(memory_.get(), kBytes), IBV_ACCESS_LOCAL_WRITE);
  events_ = own(api.ibv_create_comp_channel(context), api.ibv_destroy_comp_channel, cannot);
  make_nonblocking(fd());
  // In a flush, even unsignalled work gives a completion.
  const int room = settings.queue_pairs * kQueueDepth + kReceiveSlots;
  completions_ =
      own(api.ibv_create_cq(context, room, nullptr, events_.get(), 0), api.ibv_destroy_cq, cannot);
  for (int index = 0; index < settings.queue_pairs; ++index) {
    queues_.push_back(own(make_queue(index == 0), api.ibv_destroy_qp, cannot));
    ibv_qp_attr init{.qp_state = IBV_QPS_INIT,
                     .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                     .port_num = static_cast<uint8_t>(settings.port)};
    constexpr int kFields = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    if ((errno = api.ibv_modify_qp(queues_.back().get(), &init, kFields))) {
      throw verbs_failure(cannot);
    }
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
  QueueAddress address{.gid = std::bit_cast<GidBytes>(gid_.raw),
                       .lid = port_.lid,
                       .mtu = mtu_bytes(port_.active_mtu),
                       .first_packet = first_packet_,
                       .reads = std::min(device_->attributes().max_qp_rd_atom, kMaxReads)};
  for (const auto& queue : queues_) address.numbers.push_back(queue->qp_num);
  return address;
}

// RoCE always routes by GID. InfiniBand does so only between subnets, and otherwise by LID.
ibv_ah_attr Path::route_to(const QueueAddress& peer) const {
  const auto gid = std::bit_cast<ibv_gid>(peer.gid);
  return {.grh = {.dgid = gid,
                  .sgid_index = static_cast<uint8_t>(settings_.gid_index),
                  .hop_limit = kHopLimit,
                  .traffic_class = static_cast<uint8_t>(settings_.traffic_class)},
          .dlid = static_cast<uint16_t>(peer.lid),
          .sl = static_cast<uint8_t>(settings_.service_level),
          .is_global = port_.link_layer == IBV_LINK_LAYER_ETHERNET ||
                       gid.global.subnet_prefix != gid_.global.subnet_prefix,
          .port_num = static_cast<uint8_t>(settings_.port)};
}

void Path::connect(const QueueAddress& peer) {
  if (peer.numbers.empty()) return fail("the peer has no queue pair");
  queues_.resize(std::min(queues_.size(), peer.numbers.size()));
  ibv_mtu mtu = port_.active_mtu;
  while (mtu > IBV_MTU_256 && mtu_bytes(mtu) > peer.mtu) mtu = static_cast<ibv_mtu>(mtu - 1);
  const int reads = std::min(peer.reads, device_->attributes().max_qp_init_rd_atom);
  for (size_t index = 0; index < queues_.size() && error_.empty(); ++index) {
    ibv_qp_attr state{.qp_state = IBV_QPS_RTR,
                      .path_mtu = mtu,
                      .rq_psn = peer.first_packet,
                      .sq_psn = first_packet_,
                      .dest_qp_num = peer.numbers[index],
                      .ah_attr = route_to(peer),
                      .max_rd_atomic = static_cast<uint8_t>(reads),
                      .max_dest_rd_atomic = static_cast<uint8_t>(address().reads),
                      .min_rnr_timer = kRnrTimer,
                      .timeout = static_cast<uint8_t>(settings_.timeout),
                      .retry_cnt = static_cast<uint8_t>(settings_.retry_count),
                      .rnr_retry = kRnrRetryForEver};
    constexpr int kToReceive = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                               IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    constexpr int kToSend = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC |
                            IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    check(verbs().ibv_modify_qp(queues_[index].get(), &state, kToReceive), "no route to the peer");
    state.qp_state = IBV_QPS_RTS;
    check(verbs().ibv_modify_qp(queues_[index].get(), &state, kToSend), "cannot start sending");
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
