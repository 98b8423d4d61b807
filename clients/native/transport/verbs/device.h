#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "transport/verbs/library.h"

namespace ranklink {

// An open NIC, which all of a process's channels share.
class Device {
 public:
  static std::vector<std::string> names();
  static std::shared_ptr<Device> open(const std::string& name);

  const std::string& name() const { return name_; }
  ibv_context* context() const { return context_.get(); }
  ibv_pd* domain() const { return domain_.get(); }
  const ibv_device_attr& attributes() const { return attributes_; }
  // Only the entries in use, which may have holes between them.
  std::vector<ibv_gid_entry> gids() const;
  ibv_port_attr port(int number) const;

 private:
  explicit Device(ibv_device* device);

  const std::string name_;
  Owned<ibv_context> context_;
  Owned<ibv_pd> domain_;
  ibv_device_attr attributes_ = {};
};

inline int mtu_bytes(ibv_mtu mtu) { return 128 << mtu; }

// Memory that a NIC may touch, until this is destroyed.
class Registration {
 public:
  // If no more memory may be locked, the cached registrations give way.
  Registration(std::shared_ptr<Device> device, Buffer buffer, int access);

  // Ends the NIC's access early. The keys may not be asked for afterwards.
  void revoke() { region_.reset(); }

  const std::shared_ptr<Device>& device() const { return device_; }
  uint32_t local_key() const { return region_->lkey; }
  uint32_t remote_key() const { return region_->rkey; }

 private:
  const std::shared_ptr<Device> device_;
  Owned<ibv_mr> region_;
};

}  // namespace ranklink
