#include "transport/ascend/cann.h"

#include <dlfcn.h>

namespace ranklink::ascend {
namespace {

constexpr uint32_t kInitializedAlready = 100002;

Failure unusable(const std::string& problem) {
  return {Code::kUnavailable,
          problem +
              "; install CANN 9.1 or later, and run its set_env.sh so that libcann_hixl.so and "
              "libascendcl.so are on LD_LIBRARY_PATH"};
}

void* load(const char* name) {
  if (void* library = dlopen(name, RTLD_NOW)) return library;
  throw unusable(std::string(name) + " cannot be loaded (" + dlerror() + ")");
}

// CANN 9.0 has the other functions too, but with other layouts.
void* load_hixl() {
  void* library = load("libcann_hixl.so");
  if (dlsym(library, "HixlCSClientBatchPutSync")) return library;
  throw unusable("libcann_hixl.so is too old: it lacks HixlCSClientBatchPutSync");
}

const char* meaning(uint32_t status) {
  switch (status) {
    case 103900:
    case 107000:
      return " (a bad parameter)";
    case 103901:
    case 507046:
      return " (a time-out)";
    case 107001:
      return " (no such device)";
    case 107002:
      return " (no context)";
    case kExhausted:
      return " (a resource is used up)";
    default:
      return "";
  }
}

}  // namespace

void check(const char* call, uint32_t status) {
  if (status == 0) return;
  throw Failure{Code::kUnavailable,
                std::string(call) + " failed with " + std::to_string(status) + meaning(status)};
}

template <class... Arguments>
Function<Arguments...>::Function(void* library, const char* name)
    : name(name), unchecked(reinterpret_cast<decltype(unchecked)>(dlsym(library, name))) {
  if (!unchecked) throw unusable(std::string("CANN is too old: it lacks ") + name);
}

Cann::Cann() : hixl_(load_hixl()), acl_(load("libascendcl.so")) {}

const Cann& Cann::get() {
  static const Cann cann;
  return cann;
}

void Cann::initialize() const {
  const uint32_t status = init_.unchecked(nullptr);
  if (status != kInitializedAlready) check(init_.name, status);
}

void Cann::use_device(int device) const {
  initialize();
  set_device_(device);
}

int Cann::physical_id(int device) const {
  int32_t id;
  physical_id_(device, &id);
  return id;
}

std::vector<int> Cann::physical_ids() const {
  uint32_t count;
  initialize();
  count_devices_(&count);
  std::vector<int> ids;
  for (uint32_t device = 0; device < count; ++device) ids.push_back(physical_id(device));
  return ids;
}

}  // namespace ranklink::ascend
