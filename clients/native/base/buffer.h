// Buffers, on the host or on a device.
#pragma once

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace ranklink {

enum class Location : uint8_t { kHost, kDevice };

// Memory that a request reads or writes. It does not own the bytes.
struct Buffer {
  std::byte* data;
  uint64_t size;
  Location location;
  uint32_t tensor;  // On a device: the binding's number for the tensor that has these bytes.

  bool is_on_device() const { return location == Location::kDevice; }
  Buffer slice(uint64_t offset, uint64_t length) const {
    return {data + offset, length, location, tensor};
  }
  Buffer after(uint64_t offset) const { return slice(offset, size - offset); }

  // For a system call or a reduction kernel, which need host memory.
  std::byte* host() const {
    assert(location == Location::kHost);
    return data;
  }
  // For a NIC, or for another process.
  uint64_t address() const { return reinterpret_cast<uint64_t>(data); }
};
// A gathering write declares an array of 1,024 Buffers, and must not pay for initializing them.
static_assert(std::is_trivially_default_constructible_v<Buffer>);

inline Buffer host_buffer(const void* data, uint64_t size) {
  return {static_cast<std::byte*>(const_cast<void*>(data)), size, Location::kHost, 0};
}

// Copies all of `from` to the start of `into`, which it may overlap. Both are on the host.
inline void copy_bytes(const Buffer& into, const Buffer& from) {
  assert(from.size <= into.size);
  if (from.size > 0) std::memmove(into.host(), from.host(), from.size);
}

}  // namespace ranklink
