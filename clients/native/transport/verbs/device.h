#pragma once

#include <memory>
#include <string>
#include <vector>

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
  ibv_port_attr port(int number) const;

 private:
  explicit Device(ibv_device* device);

  const std::string name_;
  Owned<ibv_context> context_;
  Owned<ibv_pd> domain_;
  ibv_device_attr attributes_ = {};
};

inline int mtu_bytes(ibv_mtu mtu) { return 128 << mtu; }

}  // namespace ranklink
