#pragma once

#include <optional>

#include "base/mapping.h"
#include "binding/arguments.h"
#include "binding/tensors.h"
#include "transport/long_lived.h"
#include "transport/transport.h"

namespace ranklink {

// A region's bytes: a Python object's, or shared memory that a peer on this machine can map.
class Memory {
 public:
  explicit Memory(nb::handle object) : buffer_(object, Access::kWrite, {"register", "buffer"}) {}

  // A mapping cannot be empty, so an empty region maps one unused byte.
  explicit Memory(size_t size)
      : file_(create_memfd("ranklink-region", std::max<size_t>(size, 1))),
        mapping_(std::in_place, file_, std::max<size_t>(size, 1)),
        size_(size) {}

  Region region() const {
    if (!mapping_) return {buffer_.get()};
    return {host_buffer(mapping_->data(), size_), file_.get()};
  }

  // The torch.device that has the bytes, or None.
  nb::object device() const {
    return buffer_.get().is_on_device() ? tensors::of(buffer_.get()).device : nb::none();
  }

  // Closes the memfd, once no channel publishes the region. Arrays over the memory stay valid.
  void unshare() { file_ = {}; }

 private:
  PythonBuffer buffer_;
  Fd file_;
  std::optional<Mapping> mapping_;
  size_t size_ = 0;
  const std::shared_ptr<void> long_lived_ = LongLivedMemory::declare(region().buffer);
};

}  // namespace ranklink
