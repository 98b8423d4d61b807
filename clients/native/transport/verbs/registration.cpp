#include "transport/verbs/registration.h"

#include "transport/long_lived.h"

namespace ranklink {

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

std::shared_ptr<Registration> Registration::long_lived(const std::shared_ptr<Device>& device,
                                                       const std::byte* data, uint64_t size) {
  const auto make = [&](const std::byte* start, uint64_t all) -> std::shared_ptr<Registration> {
    try {
      return std::make_shared<Registration>(device, start, all, IBV_ACCESS_LOCAL_WRITE);
    } catch (const Failure&) {
      return nullptr;  // The part that a transfer needs may still fit under RLIMIT_MEMLOCK.
    }
  };
  return LongLivedMemory::registration<Registration>(device.get(), data, size, make);
}

}  // namespace ranklink
