// What backs torch.accelerator, torch.Stream, torch.Event and pinned memory.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "allocators.h"
#include "streams.h"

namespace sim {
namespace {

std::atomic<bool> is_minimal = false;
// A bit for each device that was current in a call that gives it a context in CUDA.
std::atomic<int> contexts = 0;

int index_of(c10::Device device) { return device.has_index() ? device.index() : current_device; }

Stream& ours(const c10::Stream& stream) { return Stream::at(stream.device_index(), stream.id()); }

c10::Stream theirs(const Stream& stream) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kPrivateUse1, stream.device()),
                     stream.id());
}

// One thread may record an event while another waits for it.
struct SharedEvent {
  std::mutex mutex;
  Event event;
};

Event last_recorded(void* handle) {
  if (!handle) return {};
  auto* shared = static_cast<SharedEvent*>(handle);
  std::lock_guard lock(shared->mutex);
  return shared->event;
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return c10::Device(type(), current_device); }

  void setDevice(c10::Device device) const override {
    current_device = Stream::at(index_of(device), 0).device();
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = index_of(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    synchronize_device(device < 0 ? current_device : device);
  }

  c10::Stream getStream(c10::Device device) const override {
    return theirs(Stream::current(index_of(device)));
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return theirs(Stream::at(index_of(device), 0));
  }

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    if (is_minimal) return DeviceGuardImplInterface::getNewStream(device, priority);
    return getStreamFromGlobalPool(device, false);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return theirs(Stream::from_pool(index_of(device)));
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream before = getStream(stream.device());
    ours(stream).make_current();
    return before;
  }

  bool queryStream(const c10::Stream& stream) const override {
    if (is_minimal) return DeviceGuardImplInterface::queryStream(stream);
    return ours(stream).record().query();
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    if (is_minimal) return DeviceGuardImplInterface::synchronizeStream(stream);
    ours(stream).record().synchronize();
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data, ours(stream));
  }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "an event of device ", +device,
                " cannot be recorded on a stream of device ", +stream.device_index());
    Event event = ours(stream).record();
    if (!*handle) *handle = new SharedEvent;
    auto* shared = static_cast<SharedEvent*>(*handle);
    std::lock_guard lock(shared->mutex);
    shared->event = event;
  }

  void block(void* handle, const c10::Stream& stream) const override {
    ours(stream).wait_for(last_recorded(handle));
  }

  bool queryEvent(void* handle) const override { return last_recorded(handle).query(); }
  void synchronizeEvent(void* handle) const override { last_recorded(handle).synchronize(); }

  void destroyEvent(void* handle, c10::DeviceIndex) const noexcept override {
    contexts |= 1 << current_device;
    delete static_cast<SharedEvent*>(handle);
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  bool isPinnedPtr(const void* address) const override { return pinned_block(address) != nullptr; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    c10::DeviceGuard guard(storage.device());
    c10::DataPtr data = device_allocator()->allocate(size);
    device_allocator()->copy_data(data.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

}  // namespace

extern "C" void sim_make_minimal() { is_minimal = true; }
extern "C" int sim_contexts() { return contexts; }

extern "C" void sim_register_runtime() {
  c10::impl::registerDeviceGuard(c10::kPrivateUse1, new Guard);
  c10::SetAllocator(c10::kPrivateUse1, device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace sim
