// The device tensors that buffers refer to by number. Use these with the GIL held.
#pragma once

#include <nanobind/nanobind.h>

#include "base/buffer.h"

namespace ranklink::tensors {

namespace nb = nanobind;

struct Tensor {
  nb::object bytes;  // A flat view of it, as uint8.
  nb::object device;
  Buffer buffer;
};

Buffer add(nb::object bytes, nb::object device, uint64_t address, uint64_t size);
const Tensor& of(const Buffer& buffer);
// The tensor is kept until its copies have ended, and then until the next call of sweep().
void remove(const Buffer& buffer);
void sweep();

}  // namespace ranklink::tensors
