#include "transport/verbs/addressing.h"

#include <endian.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <optional>
#include <random>
#include <thread>

#include "base/clock.h"

namespace ranklink {
namespace {

constexpr int kMaxReads = 16;
constexpr uint32_t kPacketNumbers = 1 << 24;
constexpr uint8_t kHopLimit = 64;
// A receiver that has no buffer ready is asked again every 0.64 ms, for ever.
constexpr uint8_t kRnrTimer = 12;
constexpr uint8_t kRnrRetryForEver = 7;
// The top bit of a partition key says whether the port is a full member.
constexpr uint16_t kPartitionBits = 0x7fff;
// The kernel gives ARP one second, which a switch can miss while a large job starts.
constexpr Duration kResolveTimeout = 4s;
constexpr Duration kResolvePause = 50ms;

uint64_t subnet_of(const GidBytes& gid) { return std::bit_cast<ibv_gid>(gid).global.subnet_prefix; }

}  // namespace

Addressing::Addressing(const PathSettings& settings, std::shared_ptr<Device> device)
    : settings_(settings),
      device_(std::move(device)),
      port_(device_->port(settings.port)),
      partition_index_(find_partition()) {
  ibv_gid gid;
  if (verbs().ibv_query_gid(device_->context(), settings.port, settings.gid_index, &gid) != 0) {
    throw verbs_failure("cannot read GID " + std::to_string(settings.gid_index) + " of " +
                        settings.device);
  }
  address_ = {.gid = std::bit_cast<GidBytes>(gid.raw),
              .lid = port_.lid,
              .mtu = mtu_bytes(port_.active_mtu),
              .first_packet = std::random_device()() % kPacketNumbers,
              .reads = std::min(device_->attributes().max_qp_rd_atom, kMaxReads),
              .needs_grh = (port_.flags & IBV_QPF_GRH_REQUIRED) != 0};
}

// A key has a different index on each port. RoCE has no partitions.
uint16_t Addressing::find_partition() const {
  const int wanted = settings_.partition_key & kPartitionBits;
  if (wanted == 0 || port_.link_layer == IBV_LINK_LAYER_ETHERNET) return 0;
  std::optional<uint16_t> limited;
  for (uint16_t index = 0; index < port_.pkey_tbl_len; ++index) {
    __be16 key;
    if (verbs().ibv_query_pkey(device_->context(), settings_.port, index, &key) != 0) continue;
    if ((be16toh(key) & kPartitionBits) != wanted) continue;
    // Two limited members cannot talk to each other.
    if (be16toh(key) != wanted) return index;
    limited = index;
  }
  if (limited) return *limited;
  char key[8];
  std::snprintf(key, sizeof key, "0x%04x", uint16_t(settings_.partition_key));
  throw Failure{Code::kUnavailable,
                settings_.device + " port " + std::to_string(settings_.port) +
                    " is not in partition " + key +
                    "; change RANKLINK_RDMA_PARTITION_KEY, or add the port in the subnet manager"};
}

int Addressing::current_gid_index() const {
  for (const ibv_gid_entry& entry : device_->gids()) {
    if (int(entry.port_num) == settings_.port && entry.gid_type != IBV_GID_TYPE_ROCE_V1 &&
        std::bit_cast<GidBytes>(entry.gid.raw) == address_.gid) {
      return entry.gid_index;
    }
  }
  throw Failure{Code::kUnavailable, settings_.device + " no longer has the path's GID"};
}

int Addressing::initialize(ibv_qp* queue) const {
  ibv_qp_attr state{.qp_state = IBV_QPS_INIT,
                    .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                    .pkey_index = partition_index_,
                    .port_num = static_cast<uint8_t>(settings_.port)};
  constexpr int kFields = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  return verbs().ibv_modify_qp(queue, &state, kFields);
}

// RoCE always routes by GID. InfiniBand does so between subnets, and for a port that shares its
// LID, such as a virtual function's.
ibv_ah_attr Addressing::route_to(const QueueAddress& peer) const {
  return {.grh = {.dgid = std::bit_cast<ibv_gid>(peer.gid),
                  .sgid_index = static_cast<uint8_t>(settings_.gid_index),
                  .hop_limit = kHopLimit,
                  .traffic_class = static_cast<uint8_t>(settings_.traffic_class)},
          .dlid = static_cast<uint16_t>(peer.lid),
          .sl = static_cast<uint8_t>(settings_.service_level),
          .is_global = port_.link_layer == IBV_LINK_LAYER_ETHERNET || address_.needs_grh ||
                       peer.needs_grh || subnet_of(peer.gid) != subnet_of(address_.gid),
          .port_num = static_cast<uint8_t>(settings_.port)};
}

std::string Addressing::connect(ibv_qp* queue, const QueueAddress& peer, uint32_t number) const {
  ibv_mtu mtu = port_.active_mtu;
  while (mtu > IBV_MTU_256 && mtu_bytes(mtu) > peer.mtu) mtu = static_cast<ibv_mtu>(mtu - 1);
  const int reads = std::min(peer.reads, device_->attributes().max_qp_init_rd_atom);
  ibv_qp_attr state{.qp_state = IBV_QPS_RTR,
                    .path_mtu = mtu,
                    .rq_psn = peer.first_packet,
                    .sq_psn = address_.first_packet,
                    .dest_qp_num = number,
                    .ah_attr = route_to(peer),
                    .max_rd_atomic = static_cast<uint8_t>(reads),
                    .max_dest_rd_atomic = static_cast<uint8_t>(address_.reads),
                    .min_rnr_timer = kRnrTimer,
                    .timeout = static_cast<uint8_t>(settings_.timeout),
                    .retry_cnt = static_cast<uint8_t>(settings_.retry_count),
                    .rnr_retry = kRnrRetryForEver};
  constexpr int kToReceive = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  constexpr int kToSend = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
                          IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
  const Time deadline = Clock::now() + kResolveTimeout;
  while (const int error = verbs().ibv_modify_qp(queue, &state, kToReceive)) {
    if (error != ETIMEDOUT || Clock::now() >= deadline) {
      return "no route to the peer (" + describe_errno(error) + ")";
    }
    std::this_thread::sleep_for(kResolvePause);
  }
  state.qp_state = IBV_QPS_RTS;
  const int error = verbs().ibv_modify_qp(queue, &state, kToSend);
  return error ? "cannot start sending (" + describe_errno(error) + ")" : "";
}

}  // namespace ranklink
