// libascendcl.so, and the controls that tests have over the stand-in.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>
#include <string>

#include "../../accelerator/memory.h"
#include "common.h"

namespace stand_in {
namespace {

constexpr int kDevices = 2;
constexpr Status kInitializedAlready = 100002;

struct Pinned {
  uint64_t size;
  int registrations = 0;
};

std::mutex mutex;
// Never destroyed, since threads may still run at exit.
auto& pinned = *new std::map<uint64_t, Pinned>;
auto& counters = *new std::map<std::string, int64_t>;
auto& failures = *new std::map<std::string, Status>;
std::atomic<pid_t> owner = 0;
thread_local int device = -1;

// The process's devices start at this one, as under ASCEND_RT_VISIBLE_DEVICES.
int first_physical_id() { return std::atoi(std::getenv("STAND_IN_FIRST_NPU") ?: "0"); }

}  // namespace

Status enter(const char* call) {
  insist(owner == 0 || owner == getpid(), "used after a fork");
  std::lock_guard lock(mutex);
  ++counters[call];
  return failures[call];
}

int current_physical_id() { return device < 0 ? -1 : first_physical_id() + device; }

bool count_pinned(uint64_t address, uint64_t size, int change) {
  std::lock_guard lock(mutex);
  const auto after = pinned.upper_bound(address);
  if (after == pinned.begin()) return false;
  auto& [start, block] = *std::prev(after);
  if (address + size > start + block.size) return false;
  block.registrations += change;
  return true;
}

void count(const char* counter, int64_t change) {
  std::lock_guard lock(mutex);
  counters[counter] += change;
}

extern "C" {

// A counter, or how often a function has been called.
int64_t stand_in_count(const char* name) {
  std::lock_guard lock(mutex);
  return counters[name];
}

void stand_in_fail(const char* call, Status status) {
  std::lock_guard lock(mutex);
  failures[call] = status;
}

Status aclInit(const char*) {
  STAND_IN_ENTER();
  return owner.exchange(getpid()) ? kInitializedAlready : kOk;
}

Status aclrtGetDeviceCount(uint32_t* found) {
  STAND_IN_ENTER();
  if (!found) return kAclParameter;
  *found = kDevices;
  return kOk;
}

Status aclrtGetPhyDevIdByLogicDevId(int32_t logical, int32_t* physical) {
  STAND_IN_ENTER();
  if (!physical) return kAclParameter;
  if (logical < 0 || logical >= kDevices) return kAclDevice;
  *physical = first_physical_id() + logical;
  return kOk;
}

Status aclrtSetDevice(int32_t logical) {
  STAND_IN_ENTER();
  insist(owner != 0, "a device is set before aclInit");
  if (logical < 0 || logical >= kDevices) return kAclDevice;
  device = logical;
  return kOk;
}

Status aclrtMalloc(void** made, size_t size, int32_t) {
  STAND_IN_ENTER();
  if (device < 0) return kNoContext;
  return made && size > 0 && (*made = sim_allocate(size, device)) ? kOk : kAclParameter;
}

// The stand-in for torch_npu has taken the name sim_free.
Status aclrtFree(void* address) {
  STAND_IN_ENTER();
  if (!address) return kAclParameter;
  void* const memory = dlopen("libsim_memory.so", RTLD_NOW | RTLD_NOLOAD);
  reinterpret_cast<decltype(&sim_free)>(dlsym(memory, "sim_free"))(address);
  return kOk;
}

Status aclrtMallocHost(void** made, size_t size) {
  STAND_IN_ENTER();
  if (device < 0) return kNoContext;
  if (!made || size == 0 || !(*made = std::malloc(size))) return kAclParameter;
  std::lock_guard lock(mutex);
  pinned[reinterpret_cast<uint64_t>(*made)] = {size};
  ++counters["pinned_blocks"];
  return kOk;
}

Status aclrtFreeHost(void* address) {
  STAND_IN_ENTER();
  if (device < 0) return kNoContext;
  std::lock_guard lock(mutex);
  const auto block = pinned.extract(reinterpret_cast<uint64_t>(address));
  if (!block) return kAclParameter;
  insist(block.mapped().registrations == 0, "pinned memory is freed while it is registered");
  std::free(address);
  --counters["pinned_blocks"];
  return kOk;
}
}

}  // namespace stand_in
