#include "transport/verbs/device.h"

#include <map>
#include <mutex>
#include <span>

#include "base/process.h"
#include "transport/verbs/registration_cache.h"

namespace ranklink {
namespace {

struct OpenDevices {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<Device>> by_name;
};

class DeviceList {
 public:
  // The list is null on a kernel that has no RDMA.
  DeviceList() : list_(verbs().ibv_get_device_list(&count_), verbs().ibv_free_device_list) {}
  std::span<ibv_device*> all() const { return {list_.get(), list_ ? size_t(count_) : 0}; }

 private:
  int count_ = 0;
  std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list_;
};

}  // namespace

std::vector<std::string> Device::names() {
  const DeviceList list;
  std::vector<std::string> names;
  for (const ibv_device* device : list.all()) names.emplace_back(device->name);
  return names;
}

std::shared_ptr<Device> Device::open(const std::string& name) {
  auto& open = per_process<OpenDevices>();
  std::lock_guard lock(open.mutex);
  if (auto device = open.by_name[name].lock()) return device;
  const DeviceList list;
  for (ibv_device* found : list.all()) {
    if (found->name != name) continue;
    const std::shared_ptr<Device> device(new Device(found));
    open.by_name[name] = device;
    return device;
  }
  throw Failure{Code::kUnavailable, "this process sees no RDMA device " + name +
                                        "; a container needs /dev/infiniband and the NIC's driver"};
}

Device::Device(ibv_device* device) : name_(device->name) {
  const Library& api = verbs();
  context_ = own(api.ibv_open_device(device), api.ibv_close_device, "cannot open " + name_);
  domain_ = own(api.ibv_alloc_pd(context()), api.ibv_dealloc_pd, "cannot use " + name_);
  if ((errno = api.ibv_query_device(context(), &attributes_))) {
    throw verbs_failure("cannot query " + name_);
  }
}

std::vector<ibv_gid_entry> Device::gids() const {
  size_t room = 1;
  for (int number = 1; number <= attributes_.phys_port_cnt; ++number) {
    room += port(number).gid_tbl_len;
  }
  std::vector<ibv_gid_entry> table(room);
  const ssize_t count =
      verbs()._ibv_query_gid_table(context(), table.data(), room, 0, sizeof table[0]);
  if (count < 0) {
    errno = -count;
    throw verbs_failure("cannot read the GIDs of " + name_);
  }
  table.resize(count);
  return table;
}

ibv_port_attr Device::port(int number) const {
  ibv_port_attr port = {};
  // The exported function fills in the older, shorter form of this structure.
  auto* older = reinterpret_cast<_compat_ibv_port_attr*>(&port);
  if ((errno = verbs().ibv_query_port(context(), number, older))) {
    throw verbs_failure("cannot query port " + std::to_string(number) + " of " + name_);
  }
  return port;
}

Registration::Registration(std::shared_ptr<Device> device, Buffer buffer, int access)
    : device_(std::move(device)) {
  // Unlike ibv_reg_mr, this leaves out relaxed ordering on a kernel that would refuse it.
  const auto attempt = [&] {
    return verbs().ibv_reg_mr_iova2(device_->domain(), buffer.data, buffer.size, buffer.address(),
                                    access);
  };
  ibv_mr* region = attempt();
  if (!region && errno == ENOMEM) {
    const bool has_room = RegistrationCache::get().clear();
    errno = ENOMEM;
    if (has_room) region = attempt();
  }
  if (!region) {
    throw verbs_failure("cannot register " + std::to_string(buffer.size) + " bytes with " +
                        device_->name());
  }
  region_ = {region, {verbs().ibv_dereg_mr}};
}

}  // namespace ranklink
