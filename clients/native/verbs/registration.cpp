#include "verbs/registration.h"

#include <map>
#include <mutex>

#include "base/per_process.h"
#include "verbs/verbs.h"

namespace ranklink {
namespace {

// The only cache of registrations. An entry goes before its memory can, so none is ever stale.
struct LastingMemory {
  struct Entry {
    uint64_t size;
    std::map<const Device*, std::shared_ptr<Registration>> by_device;  // Null if it was refused.
  };
  std::mutex mutex;
  std::multimap<const std::byte*, Entry> by_start;
};

}  // namespace

Registration::Registration(std::shared_ptr<Device> device, const std::byte* data, uint64_t size,
                           int access)
    : device_(std::move(device)) {
  ibv_mr* region =
      verbs().ibv_reg_mr(device_->domain(), const_cast<std::byte*>(data), size, access);
  if (!region) {
    throw verbs_failure("cannot register " + std::to_string(size) + " bytes with " +
                        device_->name());
  }
  region_ = {region, {verbs().ibv_dereg_mr}};
}

std::shared_ptr<Registration> Registration::lasting(const std::shared_ptr<Device>& device,
                                                    const std::byte* data, uint64_t size) {
  auto& lasting = per_process<LastingMemory>();
  std::lock_guard lock(lasting.mutex);
  const auto after = lasting.by_start.upper_bound(data);
  if (after == lasting.by_start.begin()) return nullptr;
  auto& [start, entry] = *std::prev(after);
  if (!fits(data - start, size, entry.size)) return nullptr;
  const auto [known, is_new] = entry.by_device.try_emplace(device.get());
  if (!is_new) return known->second;
  try {
    known->second =
        std::make_shared<Registration>(device, start, entry.size, IBV_ACCESS_LOCAL_WRITE);
  } catch (const Failure&) {
    // The part that a transfer needs may still fit under the limit.
  }
  return known->second;
}

std::shared_ptr<void> declare_lasting(std::byte* data, uint64_t size) {
  auto& lasting = per_process<LastingMemory>();
  std::lock_guard lock(lasting.mutex);
  const auto entry = lasting.by_start.insert({data, {size}});
  return {data, [&lasting, entry, depth = fork_depth()](void*) {
            if (depth != fork_depth()) return;
            std::lock_guard lock(lasting.mutex);
            lasting.by_start.erase(entry);
          }};
}

}  // namespace ranklink
