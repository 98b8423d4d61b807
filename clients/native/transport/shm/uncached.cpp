#include "transport/shm/uncached.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace ranklink {

void copy_past_cache(std::byte* into, const std::byte* from, size_t size) {
  size_t done = 0;
#ifdef __x86_64__
  constexpr size_t kLine = 64;
  done = std::min(size, -reinterpret_cast<uintptr_t>(into) % kLine);
  std::memcpy(into, from, done);
  for (; size - done >= kLine; done += kLine) {
    for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(into + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(into + done, from + done, size - done);
}

}  // namespace ranklink
