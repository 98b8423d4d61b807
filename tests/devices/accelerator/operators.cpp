// The simulated device's operators. Each runs PyTorch's CPU kernel on the memory's alias.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include "allocators.h"
#include "memory.h"
#include "streams.h"

namespace sim {
namespace {

using at::Tensor;
using torch::jit::Stack;

constexpr c10::DispatchKeySet kHostKeys(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

bool is_on_device(const Tensor& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

// Where the simulated hardware finds a tensor's bytes.
void* reach(const Tensor& tensor, size_t size) {
  const void* address = tensor.const_data_ptr();
  return is_on_device(tensor) ? alias_of(address, size) : const_cast<void*>(address);
}

size_t extent_of(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

// The memory that a task will touch.
struct Footprint {
  const void* address;
  size_t size;

  explicit Footprint(const Tensor& tensor)
      : address(tensor.const_data_ptr()), size(extent_of(tensor)) {}

  void check() const {
    if (sim_is_unfinished(address, size))
      raise("a copy overtook the kernel that writes its buffer");
  }
};

// A CPU tensor on the same bytes. Like a real kernel, it does not keep them from being reused.
Tensor host_view(const Tensor& tensor) {
  if (tensor.numel() == 0) return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  size_t size = extent_of(tensor);
  c10::Storage storage({}, size, c10::DataPtr(reach(tensor, size), c10::Device(c10::kCPU)));
  Tensor view =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kHostKeys, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
             std::optional<c10::Layout>, std::optional<c10::Device> device,
             std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, device_allocator(), kDeviceKeys,
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                     std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kDeviceKeys,
                                           c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& self, c10::IntArrayRef sizes,
                     std::optional<c10::MemoryFormat> format) {
  if (self.sizes() == sizes && !format) return self;
  size_t size =
      at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), self.storage_offset());
  if (size > self.storage().nbytes()) {
    at::detail::getPrivateUse1Hooks().resizePrivateUse1Bytes(self.storage(), size);
  }
  self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;
}

Task copy_task(const Tensor& to, const Tensor& from, Transfer transfer,
               std::shared_ptr<void> pinned) {
  auto begin = [to = Footprint(to), from = Footprint(from), pinned] {
    to.check();
    from.check();
  };
  if (to.is_contiguous() && from.is_contiguous() && to.sizes() == from.sizes() &&
      to.dtype() == from.dtype() && to.is_conj() == from.is_conj() &&
      to.is_neg() == from.is_neg()) {
    return [to = reach(to, to.nbytes()), from = reach(from, to.nbytes()), transfer, begin] {
      begin();
      transfer.move(to, from);
    };
  }
  return [to = host_view(to), from = host_view(from).expand(to.sizes()), transfer, begin] {
    begin();
    c10::InferenceMode no_autograd;
    transfer.move([&] { to.copy_(from); });
  };
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.numel() == 0 || to.is_meta()) return to;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  Stream& stream = Stream::current((is_on_device(from) ? from : to).get_device());
  if (is_on_device(to) && is_on_device(from)) {
    // Between two devices, it is in the order of both current streams.
    Stream& other = Stream::current(to.get_device());
    stream.wait_for(other.record());
    stream.queue(copy_task(to, from, {stream, kOnDevice, to.nbytes()}, nullptr));
    other.wait_for(stream.record());
    return to;
  }
  const Tensor& host = is_on_device(to) ? from : to;
  auto pinned = non_blocking ? pinned_block(host.const_data_ptr()) : nullptr;
  Direction direction = is_on_device(to) ? kToDevice : kToHost;
  Task task = copy_task(to, from, {stream, direction, to.nbytes()}, pinned);
  pinned ? stream.queue(std::move(task)) : stream.run(task);
  return to;
}

void record_on_stream(Tensor& self, c10::Stream stream) {
  record_stream(self.storage().data_ptr(), Stream::at(stream.device_index(), stream.id()));
}

// For an operator that reads and writes only shapes.
void as_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(kHostKeys, stack);
}

c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& map) {
  if (value.isTensor()) return value.toTensor().defined() ? map(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, map));
  return mapped;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// One call of any other operator. It runs late if it writes only into tensors that have their
// shapes already, which is how PyTorch calls most kernels. Otherwise it waits for its stream.
class Kernel {
 public:
  Kernel(const c10::OperatorHandle& op, Stack* stack) : op_(op), stack_(stack) {
    const auto& parameters = op.schema().arguments();
    given_ = torch::jit::pop(*stack, parameters.size());
    for (size_t index = 0; index < parameters.size(); ++index) {
      if (given_[index].isDevice()) {
        device_ = given_[index].toDevice();
        on_host_.emplace_back(c10::Device(c10::kCPU));
        continue;
      }
      on_host_.push_back(map_tensors(given_[index], [&](const Tensor& tensor) {
        return to_host(tensor, is_written(parameters[index]));
      }));
    }
  }

  void launch() {
    c10::OptionalDeviceGuard guard(device_);
    Stream& stream = Stream::current(current_device);
    const auto& returns = op_.schema().returns();
    // Random numbers come from the CPU's generator, and so must be drawn in the program's order.
    if (!op_.hasTag(at::Tag::nondeterministic_seeded) && std::ranges::all_of(returns, is_written) &&
        std::ranges::all_of(written_, [](auto& pair) { return pair.first.numel() > 0; })) {
      stream.queue([op = op_, arguments = std::move(on_host_)]() mutable {
        c10::InferenceMode no_autograd;
        op.redispatchBoxed(kHostKeys, &arguments);
      });
    } else {
      stream.run([&] { run_and_upload(); });
    }
    for (size_t index = 0; index < returns.size(); ++index) {
      stack_->push_back(is_written(returns[index]) ? argument_for(returns[index])
                                                   : on_host_[index]);
    }
  }

 private:
  Tensor to_host(const Tensor& tensor, bool is_output) {
    if (!is_on_device(tensor)) {
      TORCH_CHECK(!is_output, op_.operator_name(), " got an output that is not on the device");
      Tensor copy = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
      }
      return copy;
    }
    TORCH_CHECK(!device_ || !device_->has_index() || device_ == tensor.device(),
                "Expected all tensors to be on the same device, but found ", *device_, " and ",
                tensor.device());
    device_ = tensor.device();
    Tensor view = host_view(tensor);
    if (is_output) written_.emplace_back(tensor, view);
    return view;
  }

  void run_and_upload() {
    op_.redispatchBoxed(kHostKeys, &on_host_);
    for (auto& [tensor, view] : written_) {
      if (tensor.numel() == 0) host_view(resize(tensor, view.sizes(), {})).copy_(view);
    }
    for (size_t index = 0; index < on_host_.size(); ++index) {
      if (is_written(op_.schema().returns()[index])) continue;
      on_host_[index] = map_tensors(on_host_[index], [&](const Tensor& result) {
        Tensor uploaded = empty(result.sizes(), result.scalar_type(), {}, device_, {}, {});
        host_view(uploaded).copy_(result);
        return uploaded;
      });
    }
  }

  const c10::IValue& argument_for(const c10::Argument& result) const {
    const auto& parameters = op_.schema().arguments();
    auto same = std::ranges::find_if(parameters, [&](const c10::Argument& parameter) {
      return is_written(parameter) && *parameter.alias_info() == *result.alias_info();
    });
    return given_.at(same - parameters.begin());
  }

  const c10::OperatorHandle& op_;
  Stack* stack_;
  Stack given_;
  // The arguments, and after a kernel that does not run late, its results.
  Stack on_host_;
  std::optional<c10::Device> device_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

void launch(const c10::OperatorHandle& op, Stack* stack) { Kernel(op, stack).launch(); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy);
  library.impl("record_stream", record_on_stream);
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real",
                           "view_as_complex", "is_set_to", "set_.source_Tensor",
                           "set_.source_Storage", "set_.source_Storage_storage_offset"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<as_on_cpu>());
  }
  // The generic versions of these refuse a device that they do not know.
  for (const char* name : {"convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<launch>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<launch>());
}

}  // namespace
}  // namespace sim
