#pragma once

#include <cstddef>

namespace ranklink {

// Like memcpy, but the target is not read first, and does not stay in the cache.
void copy_past_cache(std::byte* into, const std::byte* from, size_t size);

}  // namespace ranklink
