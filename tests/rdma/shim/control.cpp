// How the shim gets into a process, and its settings, faults and counters.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "shim.h"

namespace shim {
namespace {

constexpr const char* kVariable = "TEST_VERBS_SHIM";
using Values = std::map<std::string, long, std::less<>>;

std::recursive_mutex mutex;
void* library;

// The variable holds words of the form DEVICE:NAME=VALUE. An empty DEVICE means all.
Values& values_of(std::string_view device) {
  static auto& by_device = *[] {
    auto* parsed = new std::map<std::string, Values, std::less<>>;
    char *rest = strdup(getenv(kVariable)), *word;
    while ((word = strsep(&rest, " ")) && *word) {
      const char* owner = strsep(&word, ":");
      const char* name = strsep(&word, "=");
      (*parsed)[owner][name] = atol(word);
    }
    // The child's thread has another id, so it cannot unlock its copy.
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                   [] { new (&mutex) std::recursive_mutex; });
    return parsed;
  }();
  return by_device[std::string(device)];
}

auto real_dlsym() {
  static const auto found = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
  return reinterpret_cast<decltype(&dlsym)>(found);
}

[[gnu::noinline]] void* find_wrapper(void* handle, const char* name) {
  if (!strstr(name, "ibv_") || !getenv(kVariable)) return nullptr;
  library = handle;
  for (const Wrappers& some : {device_wrappers(), memory_wrappers(), queue_wrappers()}) {
    if (some.contains(name)) return some.at(name);
  }
  return nullptr;
}

}  // namespace

Locked::Locked() : lock_guard(mutex) {}

void* real_symbol(const char* name) { return real_dlsym()(library, name); }

long setting(std::string_view device, std::string_view name, long otherwise) {
  const Locked locked;
  for (const std::string_view owner : {device, std::string_view()}) {
    const Values& values = values_of(owner);
    if (const auto found = values.find(name); found != values.end()) return found->second;
  }
  return otherwise;
}

void count(const ibv_context* context, std::string_view name, long amount) {
  const Locked locked;
  for (const char* owner : {static_cast<const char*>(context->device->name), ""}) {
    values_of(owner)[std::string(name)] += amount;
  }
}

int take_fault(const ibv_context* context, std::string_view name) {
  const Locked locked;
  for (const char* owner : {static_cast<const char*>(context->device->name), ""}) {
    Values& values = values_of(owner);
    const std::string prefix = std::string(name) + '.';
    const auto times = values.find(prefix + "times");
    if (times == values.end() || times->second == 0 || values[prefix + "after"]-- > 0) continue;
    --times->second;
    return values[prefix + "code"];
  }
  return 0;
}

int enter(const ibv_context* context, std::string_view call) {
  count(context, call);
  const int error = take_fault(context, call);
  if (error) errno = error;
  return error;
}

}  // namespace shim

#pragma GCC visibility push(default)
extern "C" {

// The last call must be a jump, since RTLD_NEXT goes by the return address. -O2 makes it one.
void* dlsym(void* handle, const char* name) noexcept {
  if (void* wrapper = shim::find_wrapper(handle, name)) return wrapper;
  return shim::real_dlsym()(handle, name);
}

void shim_set(const char* device, const char* name, long value) {
  const shim::Locked locked;
  shim::values_of(device)[name] = value;
  if (value && std::string_view(name) == "dead") shim::stop_queues(device);
}

long shim_get(const char* device, const char* name) {
  const shim::Locked locked;
  const auto& values = shim::values_of(device);
  return values.contains(name) ? values.at(name) : 0;
}
}
#pragma GCC visibility pop
