// The 16-bit floats. Their conversions have no branches, so that loops over them vectorise.
#pragma once

#include <bit>
#include <cstdint>

namespace ranklink {

[[gnu::always_inline]] inline uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -uint32_t{condition};
  return (yes & mask) | (no & ~mask);
}

struct Bfloat16 {
  uint16_t bits;

  [[gnu::always_inline]] float widen() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  // Rounds to even. A NaN must be the canonical one, which rounding leaves alone.
  [[gnu::always_inline]] static Bfloat16 narrow(float value) {
    const uint32_t wide = std::bit_cast<uint32_t>(value);
    return {static_cast<uint16_t>((wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }
};

struct Float16 {
  uint16_t bits;

  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kInfinity = 0x7c00;
  static constexpr uint32_t kLeastNormal = 0x0400;
  // The last bit of 0.5f is worth 2^-24, just as that of a subnormal float16 is.
  static constexpr uint32_t kHalfBits = std::bit_cast<uint32_t>(0.5f);

  [[gnu::always_inline]] float widen() const {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t normal =
        (magnitude << 13) + choose(magnitude >= kInfinity, 2 * kRebias, kRebias);
    const auto subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(kHalfBits + magnitude) - 0.5f);
    return std::bit_cast<float>(choose(magnitude < kLeastNormal, subnormal, normal) |
                                uint32_t{bits & 0x8000u} << 16);
  }

  [[gnu::always_inline]] static Float16 narrow(float value) {
    const uint32_t wide = std::bit_cast<uint32_t>(value), magnitude = wide & 0x7fffffff;
    const uint32_t normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - kHalfBits;
    uint32_t result = choose(normal > kInfinity, kInfinity, normal);
    result = choose(magnitude < kRebias + (kLeastNormal << 13), subnormal, result);
    result = choose(magnitude > 0x7f800000, 0x7e00, result);
    return {static_cast<uint16_t>(result | (wide >> 16 & 0x8000))};
  }
};

}  // namespace ranklink
