// Joins a rank's Copier to the Python code that drives its accelerators.
#pragma once

#include "binding/arguments.h"
#include "binding/calls.h"
#include "progress/worker.h"

namespace ranklink {

// The Python objects that own a request's buffers.
struct KeepAlive {
  PythonBuffer buffer;
  nb::object memory;
  pool::Vector<PythonBuffer> operands;
  // Every device buffer among those. It is empty for most calls.
  std::vector<Buffer> on_device;

  void note(const Buffer& part) {
    if (part.is_on_device()) on_device.push_back(part);
  }
};

// A blocking call up to this size makes its own copies.
constexpr uint64_t kMaxAssistedBytes = 64 << 10;

// Use it with the GIL held, unless a method says otherwise.
class Devices {
 public:
  // A call's view of its thread's current streams.
  struct Call {
    DeviceWorkPtr after;     // Null if they are idle.
    nb::object idle_device;  // Set if there is only one, and the caller may copy on it.
  };

  // A call that tells the peer that regions are ready must follow the work on those too.
  bool concern(const KeepAlive& buffers, bool concerns_regions) const {
    return !buffers.on_device.empty() || (concerns_regions && region_devices_);
  }
  Call begin_call(const KeepAlive& buffers, bool concerns_regions);

  // Polls for a moment with the GIL released, and makes small copies on the caller's idle stream.
  void assist(Copier::Assistance& assistance, nb::handle device, Worker& worker, Activity& own,
              Request& request, std::optional<GilRelease>& released);
  // Without the GIL: waits until a failed call's buffers are its caller's again.
  static void await_copies(const std::vector<Buffer>& buffers);

  static void bind(nb::module_& module);

 private:
  nb::tuple describe(const Buffer& end, const DeviceCopy& copy) const;
  nb::list batch(std::vector<DeviceCopyPtr> copies) const;
  std::optional<Failure> copy_now(const DeviceCopy& copy);

  nb::object stager_;
  nb::object region_devices_;
  nb::object pool_;
  const std::byte* pool_start_ = nullptr;
};

}  // namespace ranklink
