// Device memory and pinned host memory, handed out as PyTorch's CUDA allocators do.
#pragma once

#include <c10/core/Allocator.h>

#include <memory>

#include "streams.h"

namespace sim {

// Allocates on the current device, for its current stream.
c10::Allocator* device_allocator();
// Keeps the memory from reuse, once freed, until what the stream holds by then has run.
void record_stream(const c10::DataPtr& data, Stream& stream);
// Throws unless the range is device memory.
void* alias_of(const void* address, size_t size);
void copy_on_device(Stream& stream, void* to, const void* from, size_t size);

c10::Allocator* pinned_allocator();
// A share in the pinned block that holds the address, or null.
std::shared_ptr<void> pinned_block(const void* address);

}  // namespace sim
