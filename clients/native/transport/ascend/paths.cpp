#include "transport/ascend/paths.h"

#include <arpa/inet.h>

namespace ranklink::ascend {
namespace {

EndpointDesc endpoint_at(const std::string& address, uint32_t physical_id, uint32_t die) {
  const bool is_ipv6 = address.find(':') != address.npos;
  EndpointDesc endpoint{.protocol = EndpointDesc::kRoce,
                        .address_type = is_ipv6 ? EndpointDesc::kIpv6 : EndpointDesc::kIpv4,
                        .location = EndpointDesc::kOnDevice,
                        .physical_id = physical_id,
                        .super_device_id = die};
  if (inet_pton(is_ipv6 ? AF_INET6 : AF_INET, address.c_str(), endpoint.address) == 1) {
    return endpoint;
  }
  throw Failure{Code::kUnavailable, address + " is not an IP address"};
}

}  // namespace

void Paths::move_to(uint32_t path, const std::string& reason) {
  std::lock_guard lock(mutex_);
  path = std::min(path, count());
  if (path <= current_) return;
  current_ = path;
  reason_ = reason;
  if (report_) report_(reason, (1u << path) - 1);
}

std::string Paths::reason_for_move() {
  std::lock_guard lock(mutex_);
  return reason_;
}

void Paths::note_staging(const std::string& reason) {
  std::lock_guard lock(mutex_);
  if (std::exchange(has_noted_, true) || !report_) return;
  report_("some memory is staged, as the NIC cannot use it: " + reason, 0);
}

void Paths::stop_reporting() {
  std::lock_guard lock(mutex_);
  report_ = nullptr;
}

BlockPtr Paths::block_of(Buffer buffer) {
  const BlockPtr block = find_block(buffer.data);
  if (!block || !block->obstacle.empty() || !block->contains(buffer)) {
    note_staging(block && !block->obstacle.empty() ? block->obstacle
                                                   : "it is not from torch_npu's allocator");
    return nullptr;
  }
  int device = kNoDevice;
  if (device_.compare_exchange_strong(device, block->device) || device == block->device) {
    return block;
  }
  note_staging("it is on NPU " + std::to_string(block->device) + ", and the channel on NPU " +
               std::to_string(device));
  return nullptr;
}

bool Paths::has_device() const {
  return settings.paths[0].physical_id || latest_device() != kNoDevice;
}

int Paths::find_device() const {
  const auto wanted = settings.paths[0].physical_id;
  if (!wanted) return latest_device();
  const std::vector<int> ids = Cann::get().physical_ids();
  if (const auto found = std::ranges::find(ids, *wanted); found != ids.end()) {
    return found - ids.begin();
  }
  throw Failure{Code::kUnavailable, "NPU " + std::to_string(*wanted) + ", which has the address " +
                                        settings.paths[0].local + ", is not visible to the rank"};
}

EndpointDesc Paths::enter(uint32_t path) {
  if (int none = kNoDevice; device_ == none) device_.compare_exchange_strong(none, find_device());
  const Cann& cann = Cann::get();
  cann.use_device(device_);
  const NicPair& nics = settings.paths[path];
  return endpoint_at(nics.local, nics.physical_id.value_or(cann.physical_id(device_)),
                     nics.local_die);
}

EndpointDesc Paths::remote_endpoint(uint32_t path, uint32_t physical_id) const {
  return endpoint_at(settings.paths[path].remote, physical_id, settings.paths[path].remote_die);
}

}  // namespace ranklink::ascend
