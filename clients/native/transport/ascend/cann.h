// What this transport uses of CANN, which is loaded at run time. The layouts are HIXL 9.1's and
// 9.2's, from its cs/hixl_cs.h and hcomm_res_defs.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "base/failure.h"

namespace ranklink::ascend {

struct EndpointDesc {
  static constexpr int32_t kRoce = 1, kIpv4 = 0, kIpv6 = 1, kOnDevice = 0;

  int32_t protocol;
  int32_t address_type;
  uint8_t address[36];
  int32_t location;
  uint32_t physical_id;
  uint32_t super_device_id;
  uint8_t spare[104];
};
static_assert(sizeof(EndpointDesc) == 160 && offsetof(EndpointDesc, address_type) == 4 &&
              offsetof(EndpointDesc, address) == 8 && offsetof(EndpointDesc, location) == 44 &&
              offsetof(EndpointDesc, physical_id) == 48 &&
              offsetof(EndpointDesc, super_device_id) == 52);

struct Config {
  const char* json;
  uint8_t spare[120];
};
static_assert(sizeof(Config) == 128);

struct ServerDesc {
  const EndpointDesc* endpoints;
  const char* host;
  uint32_t port;
  uint32_t endpoint_count;
  uint8_t spare[104];
};
static_assert(sizeof(ServerDesc) == 128 && offsetof(ServerDesc, host) == 8 &&
              offsetof(ServerDesc, port) == 16 && offsetof(ServerDesc, endpoint_count) == 20);

struct ClientDesc {
  const EndpointDesc* local;
  const EndpointDesc* remote;
  const char* host;
  uint32_t port;
  uint8_t traffic_class;
  uint8_t service_level;
  uint8_t spare[98];
};
static_assert(sizeof(ClientDesc) == 128 && offsetof(ClientDesc, remote) == 8 &&
              offsetof(ClientDesc, host) == 16 && offsetof(ClientDesc, port) == 24 &&
              offsetof(ClientDesc, traffic_class) == 28 &&
              offsetof(ClientDesc, service_level) == 29);

struct OpDesc {
  uint64_t remote;
  std::byte* local;
  uint64_t size;
};
static_assert(sizeof(OpDesc) == 24 && offsetof(OpDesc, local) == 8 && offsetof(OpDesc, size) == 16);

struct MemoryDesc {
  static constexpr int32_t kDevice = 0, kHost = 1;

  int32_t type;
  uint64_t address;
  uint64_t size;
};
static_assert(sizeof(MemoryDesc) == 24 && offsetof(MemoryDesc, address) == 8 &&
              offsetof(MemoryDesc, size) == 16);

enum class TransferState : int32_t { kWaiting = 0, kDone = 1 };

constexpr uint32_t kExhausted = 203900;

// Throws Unavailable, with the call's name, unless the status is 0.
void check(const char* call, uint32_t status);

// One of CANN's functions. Calling it checks its status, and `unchecked` returns that.
template <class... Arguments>
struct Function {
  Function(void* library, const char* name);
  void operator()(Arguments... arguments) const { check(name, unchecked(arguments...)); }

  const char* name;
  uint32_t (*unchecked)(Arguments...);
};

class Cann {
 private:
  Cann();

  void* const hixl_;
  void* const acl_;

 public:
  using Handle = void*;
  using Register = Function<Handle, const char*, const MemoryDesc*, Handle*>;
  using Submit = Function<Handle, uint32_t, const OpDesc*, Handle*>;

  // Throws Unavailable if CANN is missing or too old.
  static const Cann& get();

  // Gives the calling thread the device's context. The device is never reset, as torch shares it.
  void use_device(int device) const;
  int physical_id(int device) const;
  // Of the devices that this process may use, in their order.
  std::vector<int> physical_ids() const;

  Function<const ServerDesc*, const Config*, Handle*> create_server{hixl_, "HixlCSServerCreate"};
  Register register_at_server{hixl_, "HixlCSServerRegMem"};
  Function<Handle, uint32_t> listen{hixl_, "HixlCSServerListen"};
  Function<Handle, Handle> unregister_at_server{hixl_, "HixlCSServerUnregMem"};
  Function<Handle> destroy_server{hixl_, "HixlCSServerDestroy"};

  Function<const ClientDesc*, const Config*, Handle*> create_client{hixl_, "HixlCSClientCreate"};
  Register register_at_client{hixl_, "HixlCSClientRegMem"};
  Function<Handle, uint32_t> connect{hixl_, "HixlCSClientConnect"};
  Function<Handle, MemoryDesc**, char***, uint32_t*, uint32_t> list_remote{
      hixl_, "HixlCSClientGetRemoteMem"};
  Submit put{hixl_, "HixlCSClientBatchPutAsync"};
  Submit get_from_peer{hixl_, "HixlCSClientBatchGetAsync"};
  Function<Handle, Handle, TransferState*> query{hixl_, "HixlCSClientQueryCompleteStatus"};
  Function<Handle> destroy_client{hixl_, "HixlCSClientDestroy"};

  Function<void**, size_t> allocate_pinned{acl_, "aclrtMallocHost"};
  Function<void*> free_pinned{acl_, "aclrtFreeHost"};
  Function<void*> free_on_device{acl_, "aclrtFree"};

 private:
  void initialize() const;

  Function<uint32_t*> count_devices_{acl_, "aclrtGetDeviceCount"};
  Function<const char*> init_{acl_, "aclInit"};
  Function<int32_t> set_device_{acl_, "aclrtSetDevice"};
  Function<int32_t, int32_t*> physical_id_{acl_, "aclrtGetPhyDevIdByLogicDevId"};
};

}  // namespace ranklink::ascend
