#include "transport/verbs/registration.h"

#include "transport/long_lived.h"

namespace ranklink {

Registration::Registration(std::shared_ptr<Device> device, Buffer buffer, int access)
    : device_(std::move(device)) {
  ibv_mr* region = verbs().ibv_reg_mr(device_->domain(), buffer.data, buffer.size, access);
  if (!region) {
    throw verbs_failure("cannot register " + std::to_string(buffer.size) + " bytes with " +
                        device_->name());
  }
  region_ = {region, {verbs().ibv_dereg_mr}};
}

std::shared_ptr<Registration> Registration::long_lived(const std::shared_ptr<Device>& device,
                                                       Buffer buffer) {
  const auto make = [&](Buffer all) -> std::shared_ptr<Registration> {
    try {
      return std::make_shared<Registration>(device, all, IBV_ACCESS_LOCAL_WRITE);
    } catch (const Failure&) {
      return nullptr;  // The part that a transfer needs may still fit under RLIMIT_MEMLOCK.
    }
  };
  return LongLivedMemory::registration<Registration>(device.get(), buffer, make);
}

}  // namespace ranklink
