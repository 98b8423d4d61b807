// A stand-in for hardware NICs, between a program and libibverbs. __init__.py lists its settings.
#pragma once

#include <infiniband/verbs.h>

#include <map>
#include <mutex>
#include <string>
#include <string_view>

#undef ibv_get_device_list
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace shim {

// One lock guards all of the shim.
struct Locked : std::lock_guard<std::recursive_mutex> {
  Locked();
};

void* real_symbol(const char* name);
#define REAL(name) reinterpret_cast<decltype(&::name)>(shim::real_symbol(#name))

// What dlsym returns in place of libibverbs' functions.
using Wrappers = std::map<std::string_view, void*>;
#define WRAP(name, wrapper) {#name, reinterpret_cast<void*>(decltype (&::name)(wrapper))}
Wrappers device_wrappers();
Wrappers memory_wrappers();
Wrappers queue_wrappers();

// A device's own value, or else the one for all devices.
long setting(std::string_view device, std::string_view name, long otherwise = 0);
inline long setting(const ibv_context* context, std::string_view name, long otherwise = 0) {
  return setting(context->device->name, name, otherwise);
}
// Adds to the device's counter and to the total.
void count(const ibv_context* context, std::string_view name, long amount = 1);
// Uses up one of the faults that were ordered under this name. Returns its code, or 0.
int take_fault(const ibv_context* context, std::string_view name);
// Counts a call. Returns the error that it must fail with, which is in errno too, or 0.
int enter(const ibv_context* context, std::string_view call);

inline std::nullptr_t refuse(int error) {
  errno = error;
  return nullptr;
}

// Checks a queue pair's addresses, and turns InfiniBand's into Soft-RoCE's. Returns an errno.
int translate_address(const ibv_qp* queue, ibv_qp_attr& attributes, int mask, long& partition);
// A provider gives the kernel its context's async_fd with each new queue. While one of these lives,
// that is the kernel's own again.
class KernelEvents {
 public:
  explicit KernelEvents(ibv_context* context);
  ~KernelEvents() { context_->async_fd = shown_; }

 private:
  ibv_context* const context_;
  const int shown_;
};
void wrap_data_path(ibv_context* context);
void stop_queues(std::string_view device);

}  // namespace shim
