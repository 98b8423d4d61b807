#include "binding/devices.h"

#include <nanobind/stl/optional.h>
#include <sched.h>

#include "binding/handles.h"
#include "binding/tensors.h"

namespace ranklink {
namespace {

using nb::literals::operator""_a;

// How long a caller assists after its last copy. It covers a round trip between two such callers.
constexpr Duration kAssistFor = 500us;
constexpr Duration kCopyPoll = 50us;
// With larger batches, the wire and the device would take turns instead of overlapping.
constexpr uint64_t kBatchBytes = 1 << 20;

struct CopierHandle {
  std::shared_ptr<Runtime> runtime;

  Copier& get() const { return runtime->worker().copier(); }
  Devices& devices() const { return runtime->devices(); }
};

struct StreamWorkHandle {
  DeviceWorkPtr work = std::make_shared<DeviceWork>();
};

struct CopiesHandle {
  std::vector<DeviceCopyPtr> copies;
};

std::optional<Failure> from_optional_fault(const std::optional<nb::bytes>& fault) {
  return fault ? std::optional(from_fault(*fault)) : std::nullopt;
}

}  // namespace

Devices::Call Devices::begin_call(const KeepAlive& buffers, bool concerns_regions) {
  if (!stager_) throw group_is_closed();
  nb::set devices = concerns_regions && region_devices_ ? nb::set(region_devices_) : nb::set();
  for (const Buffer& buffer : buffers.on_device) devices.add(tensors::of(buffer).device);
  const nb::object work = stager_.attr("follow_streams")(devices);
  if (!work.is_none()) return {nb::cast<StreamWorkHandle&>(work).work};
  return {nullptr, devices.size() == 1 ? nb::borrow(*devices.begin()) : nb::object()};
}

// A tensor or a memoryview, and an offset in it.
nb::tuple Devices::describe(const Buffer& end, const DeviceCopy& copy) const {
  if (end.is_on_device()) {
    const tensors::Tensor& tensor = tensors::of(end);
    return nb::make_tuple(tensor.bytes, end.data - tensor.buffer.data);
  }
  if (copy.host.is_pinned) return nb::make_tuple(pool_, end.data - pool_start_);
  char* bytes = reinterpret_cast<char*>(end.host());
  return nb::make_tuple(nb::steal(PyMemoryView_FromMemory(bytes, end.size, PyBUF_WRITE)), 0);
}

// A batch's copies are on one side stream, and one event follows them all.
nb::list Devices::batch(std::vector<DeviceCopyPtr> copies) const {
  nb::list batches;
  for (size_t next = 0; next < copies.size();) {
    const nb::object& device = tensors::of(copies[next]->on_device()).device;
    const SideStream stream = copies[next]->stream;
    CopiesHandle handle;
    nb::list parts;
    for (uint64_t bytes = 0; next < copies.size() && bytes < kBatchBytes; ++next) {
      const DeviceCopy& copy = *copies[next];
      if (copy.stream != stream || !tensors::of(copy.on_device()).device.is(device)) break;
      parts.append(
          nb::make_tuple(describe(copy.into, copy), describe(copy.from, copy), copy.from.size));
      bytes += copy.from.size;
      handle.copies.push_back(std::move(copies[next]));
    }
    batches.append(nb::make_tuple(device, stream == SideStream::kIn, parts, std::move(handle)));
  }
  return batches;
}

// Python code could raise KeyboardInterrupt half-way, so none runs unless the copy fails.
std::optional<Failure> Devices::copy_now(const DeviceCopy& copy) {
  const auto view = [&](const Buffer& end) {
    const nb::tuple place = describe(end, copy);
    const nb::object whole = place[0];
    const bool is_whole = end.is_on_device() && tensors::of(end).buffer.size == end.size;
    return is_whole ? whole : whole.attr("narrow")(0, place[1], end.size);
  };
  try {
    view(copy.into).attr("copy_")(view(copy.from));
    return std::nullopt;
  } catch (const nb::python_error& error) {
    try {
      return from_fault(nb::cast<nb::bytes>(stager_.attr("fault_of")(error.value())));
    } catch (const nb::python_error&) {
      return Failure{Code::kUnavailable, error.what()};
    }
  }
}

void Devices::assist(Copier::Assistance& assistance, nb::handle device, Worker& worker,
                     Activity& own, Request& request, std::optional<GilRelease>& released) {
  const auto suits = [&](const DeviceCopy& copy) {
    const Buffer& end = copy.on_device();
    return copy.host.is_pinned && end.size <= kMaxAssistedBytes &&
           tensors::of(end).device.is(device);
  };
  for (Time now = Clock::now(), copied = now; !request.done() && now - copied < kAssistFor;
       now = Clock::now()) {
    if (!assistance.has_copies()) {
      if (!own.drive(now)) sched_yield();
      continue;
    }
    released.reset();
    const DeviceCopyPtr copy = stager_ ? assistance.take(suits) : nullptr;
    const std::optional<Failure> failure = copy ? copy_now(*copy) : std::nullopt;
    released.emplace();
    if (!copy) return;
    worker.copier().finish({&copy, 1}, failure);
    copied = Clock::now();
  }
}

void Devices::await_copies(const std::vector<Buffer>& buffers) {
  for (const Buffer& buffer : buffers) {
    const Time deadline = Clock::now() + nic_timeout(buffer.size);
    while (Copier::is_in_use(buffer.tensor) && Clock::now() < deadline) {
      std::this_thread::sleep_for(kCopyPoll);
    }
  }
}

void Devices::bind(nb::module_& module) {
  nb::class_<StreamWorkHandle>(module, "StreamWork")
      .def(nb::init<>())
      .def("done", [](StreamWorkHandle& self) { return self.work->done(); })
      .def("failure", [](StreamWorkHandle& self) { return to_python(self.work->failure()); })
      .def(
          "finish",
          [](StreamWorkHandle& self, std::optional<nb::bytes> fault) {
            const auto why = from_optional_fault(fault);
            const GilRelease released;
            if (const auto waiter = self.work->finish(why)) waiter->resume();
          },
          "fault"_a.none());
  nb::class_<CopiesHandle>(module, "Copies");
  nb::class_<CopierHandle>(module, "Copier")
      .def("__init__",
           [](CopierHandle* self, WorkerHandle& worker, nb::object stager) {
             new (self) CopierHandle{worker.runtime};
             self->devices().stager_ = std::move(stager);
           })
      .def("set_region_devices",
           [](CopierHandle& self, nb::list devices) {
             self.devices().region_devices_ = devices.size() ? nb::object(devices) : nb::object();
           })
      .def("set_pool",
           [](CopierHandle& self, nb::object pool, uint64_t address, uint64_t size) {
             if (self.devices().pool_.is(pool)) return;
             const Buffer memory = host_buffer(reinterpret_cast<void*>(address), size);
             self.devices().pool_ = std::move(pool);
             self.devices().pool_start_ = memory.data;
             self.get().pool().add(memory);
           })
      .def("take",
           [](CopierHandle& self, double seconds) {
             const Time deadline =
                 Clock::now() + std::chrono::duration_cast<Duration>(Seconds(seconds));
             return self.devices().batch(without_gil([&] { return self.get().take(deadline); }));
           })
      .def("wake", [](CopierHandle& self) { self.get().wake(); })
      .def(
          "finish",
          [](CopierHandle& self, CopiesHandle& handle, std::optional<nb::bytes> fault) {
            const auto why = from_optional_fault(fault);
            {
              const GilRelease released;
              self.get().finish(std::exchange(handle.copies, {}), why);
            }
            tensors::sweep();
          },
          "copies"_a, "fault"_a.none())
      .def("stop", [](CopierHandle& self) {
        {
          const GilRelease released;
          self.get().stop(group_is_closed());
        }
        tensors::sweep();
        self.devices() = {};
      });
}

}  // namespace ranklink
