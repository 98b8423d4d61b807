#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "transport/verbs/device.h"

namespace ranklink {

// Registered memory for packets, one to a slot.
class Slots {
 public:
  static constexpr size_t kBytes = 4096;

  Slots(const std::shared_ptr<Device>& device, size_t count)
      : memory_(allocate(count)),
        registration_(device, host_buffer(memory_.get(), count * kBytes), IBV_ACCESS_LOCAL_WRITE) {}

  std::byte* at(size_t index) const { return memory_.get() + index * kBytes; }
  uint32_t key() const { return registration_.local_key(); }

 private:
  struct Free {
    void operator()(std::byte* memory) const { std::free(memory); }
  };

  static std::byte* allocate(size_t count) {
    void* memory = std::aligned_alloc(kBytes, count * kBytes);
    return memory ? static_cast<std::byte*>(memory) : throw std::bad_alloc();
  }

  const std::unique_ptr<std::byte, Free> memory_;
  const Registration registration_;
};

}  // namespace ranklink
