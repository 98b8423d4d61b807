#include "binding/arguments.h"

#include <algorithm>
#include <string_view>

#include "base/dtype.h"
#include "base/failure.h"
#include "binding/tensors.h"

namespace ranklink {
namespace {

constexpr Duration kMaxWait = 50ms;
constexpr size_t kMaxValueLength = 80;

constexpr const char* kNotABuffer =
    "an object with the buffer protocol or DLPack, such as a NumPy array or a dense tensor "
    "(view an array of ml_dtypes or datetime64 as integers)";
constexpr const char* kNotContiguous =
    "C-contiguous memory, as it is never copied; use numpy.ascontiguousarray or Tensor.contiguous";
constexpr const char* kNotWritable = "writable memory, and this is read-only";

TypeCode opaque(std::string_view format) {
  unsigned hash = 0;
  for (const unsigned char letter : format) hash = hash * 31 + letter;
  return static_cast<TypeCode>(static_cast<unsigned>(TypeCode::kFirstHashed) + hash % 127);
}

// From a struct-module format of one native-endian element. Anything else is opaque.
TypeCode type_code(std::string_view format) {
  if (format.starts_with('@') || format.starts_with('=') || format.starts_with('<')) {
    format.remove_prefix(1);
  }
  if (format.size() == 2 && format[0] == 'Z') return TypeCode::kComplex;
  if (format.size() != 1) return opaque(format);
  const auto among = [&](std::string_view codes) {
    return std::ranges::count(codes, format[0]) > 0;
  };
  if (among("efdg")) return TypeCode::kFloat;
  if (among("bhilqn")) return TypeCode::kInt;
  if (among("BHILQNc")) return TypeCode::kUint;
  return among("?") ? TypeCode::kBool : opaque(format);
}

// Pointers mean nothing to another process, and receiving over them would crash this one.
bool holds_objects(std::string_view format) {
  bool in_field_name = false;
  for (const char letter : format) {
    if (letter == ':') in_field_name = !in_field_name;
    if (letter == 'O' && !in_field_name) return true;
  }
  return false;
}

// PyTorch can mark a tensor as conjugated or negated without changing its bytes.
bool is_lazy_view(nb::handle object) {
  return nb::cast<bool>(object.attr("is_conj")()) || nb::cast<bool>(object.attr("is_neg")());
}

bool is_contiguous(const nb::ndarray<nb::ro>& tensor) {
  int64_t stride = 1;
  for (size_t axis = tensor.ndim(); axis-- > 0 && tensor.size() > 0;) {
    if (tensor.shape(axis) != 1 && tensor.stride(axis) != stride) return false;
    stride *= tensor.shape(axis);
  }
  return true;
}

}  // namespace

void Argument::reject(const std::string& shown, const std::string& expected) const {
  throw Failure{Code::kInvalid,
                std::string(operation) + ": " + name + " is " + shown + "; expected " + expected};
}

void Argument::reject(nb::handle value, const std::string& expected) const {
  const std::string shown = nb::repr(value).c_str();
  reject(shown.size() > kMaxValueLength ? shown.substr(0, kMaxValueLength) + "..." : shown,
         expected);
}

uint64_t Argument::integer(nb::handle value, uint64_t highest, const char* what) const {
  int overflow = 0;
  const bool is_integer = PyIndex_Check(value.ptr()) && !PyBool_Check(value.ptr());
  const long long number = is_integer ? PyLong_AsLongLongAndOverflow(value.ptr(), &overflow) : -1;
  if (number < 0 || static_cast<uint64_t>(number) > highest) {
    PyErr_Clear();
    reject(value, std::string(what) + " from 0 to " + std::to_string(highest));
  }
  return number;
}

Duration wait_limit(const char* operation, nb::handle timeout) {
  if (timeout.is_none()) return kMaxWait;
  const double seconds = PyBool_Check(timeout.ptr()) ? -1 : PyFloat_AsDouble(timeout.ptr());
  if (!(seconds >= 0)) {
    PyErr_Clear();
    Argument{operation, "timeout"}.reject(timeout, "a number of seconds, 0 or more");
  }
  return std::chrono::duration_cast<Duration>(std::min<Seconds>(Seconds(seconds), kMaxWait));
}

PythonBuffer::PythonBuffer(nb::handle object, Access access, Argument argument) : PythonBuffer() {
  const char* expected = open(object, access, argument);
  if (expected) argument.reject(std::string("a ") + Py_TYPE(object.ptr())->tp_name, expected);
}

PythonBuffer::PythonBuffer(PythonBuffer&& other) noexcept
    : view_(std::exchange(other.view_, {})),
      tensor_(std::move(other.tensor_)),
      buffer_(std::exchange(other.buffer_, {})),
      dtype_(other.dtype_) {}

PythonBuffer::~PythonBuffer() {
  if (view_.obj) PyBuffer_Release(&view_);
  if (buffer_.is_on_device()) tensors::remove(buffer_);
}

const char* PythonBuffer::open(nb::handle object, Access access, Argument argument) {
  if (PyObject_CheckBuffer(object.ptr())) return open_buffer_protocol(object, access);
  const nb::object is_cpu = nb::getattr(object, "is_cpu", nb::none());
  if (!is_cpu.is_none() && nb::hasattr(object, "is_neg")) {
    if (is_lazy_view(object)) {
      return "a tensor that holds its values; use resolve_conj().resolve_neg()";
    }
    if (!is_true(is_cpu)) return open_device_tensor(object, argument);
  }
  return open_dlpack(object, access);
}

const char* PythonBuffer::open_device_tensor(nb::handle object, Argument argument) {
  // A static's initializer holds a lock, and an import releases the GIL, so that could deadlock.
  static nb::handle flatten;
  if (!flatten) {
    flatten = nb::getattr(nb::module_::import_("ranklink._device.tensors"), "flatten").release();
  }
  const nb::object flat = flatten(object, argument.operation, argument.name);
  dtype_ = nb::cast<uint16_t>(flat[4]);
  if (const auto size = nb::cast<uint64_t>(flat[3])) {
    buffer_ = tensors::add(flat[0], flat[1], nb::cast<uint64_t>(flat[2]), size);
  }
  return nullptr;
}

const char* PythonBuffer::open_buffer_protocol(nb::handle object, Access access) {
  if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    view_ = {};
    return kNotABuffer;
  }
  const std::string_view format = view_.format ? view_.format : "B";
  const TypeCode code = type_code(format);
  if (code >= TypeCode::kFirstHashed && holds_objects(format)) return "numbers, not Python objects";
  if (!PyBuffer_IsContiguous(&view_, 'C')) return kNotContiguous;
  if (access == Access::kWrite && view_.readonly) return kNotWritable;
  buffer_ = host_buffer(view_.buf, view_.len);
  dtype_ = make_dtype(code, view_.itemsize);
  return nullptr;
}

const char* PythonBuffer::open_dlpack(nb::handle object, Access access) {
  // With conversion, a receive could land in a temporary copy.
  constexpr bool kConvert = false;
  if (nb::ndarray<> writable; !object.is_none() && nb::try_cast(object, writable, kConvert)) {
    tensor_ = nb::ndarray<nb::ro>(writable);
  } else if (object.is_none() || !nb::try_cast(object, tensor_, kConvert)) {
    return kNotABuffer;
  } else if (access == Access::kWrite) {
    return kNotWritable;
  }
  if (tensor_.device_type() != nb::device::cpu::value) {
    return "host memory or a torch tensor; torch.from_dlpack makes one of a device's array";
  }
  buffer_ = host_buffer(tensor_.data(), tensor_.nbytes());
  if (!is_contiguous(tensor_)) return kNotContiguous;
  dtype_ = make_dtype(static_cast<TypeCode>(tensor_.dtype().code), tensor_.itemsize());
  return nullptr;
}

}  // namespace ranklink
