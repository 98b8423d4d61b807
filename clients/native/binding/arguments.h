// Checks the arguments of a transfer. Checking them in Python would slow small messages down.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <string>

#include "base/buffer.h"
#include "base/clock.h"

namespace ranklink {

namespace nb = nanobind;

// Names an argument in errors.
struct Argument {
  const char* operation;
  const char* name;

  [[noreturn]] void reject(const std::string& shown, const std::string& expected) const;
  [[noreturn]] void reject(nb::handle value, const std::string& expected) const;

  // An integer from 0 to `highest`.
  uint64_t integer(nb::handle value, uint64_t highest, const char* what = "an integer") const;
};

// How long a native wait may last for a `timeout` argument. It is always short, so that Python
// runs its signal handlers and keeps the real deadline.
Duration wait_limit(const char* operation, nb::handle timeout);

inline bool is_true(nb::handle value) { return static_cast<bool>(nb::bool_(value)); }

enum class Access { kRead, kWrite };

// A Python object's buffer, kept alive and in place. Make and destroy it with the GIL held.
class PythonBuffer {
 public:
  PythonBuffer() = default;
  PythonBuffer(nb::handle object, Access access, Argument argument);
  PythonBuffer(PythonBuffer&& other) noexcept;
  PythonBuffer& operator=(PythonBuffer&&) = delete;
  ~PythonBuffer();

  const Buffer& get() const { return buffer_; }
  uint64_t size() const { return buffer_.size; }
  bool overlaps(const PythonBuffer& other) const {
    const Buffer &a = buffer_, &b = other.buffer_;
    return a.location == b.location &&
           std::max(a.data, b.data) < std::min(a.data + a.size, b.data + b.size);
  }
  uint16_t dtype() const { return dtype_; }

 private:
  // Each returns what is wrong with the object, or null.
  const char* open_buffer_protocol(nb::handle object, Access access);
  const char* open_dlpack(nb::handle object, Access access);
  const char* open_device_tensor(nb::handle object, Argument argument);
  const char* open(nb::handle object, Access access, Argument argument);

  Py_buffer view_ = {};
  nb::ndarray<nb::ro> tensor_;
  Buffer buffer_ = {};
  uint16_t dtype_ = 0;
};

}  // namespace ranklink
