#pragma once

#include <cstdint>

#include "transport/sink.h"

namespace ranklink {

// A signature carries these numbers.
enum class ReduceOp : uint8_t { kNone, kSum, kProd, kMin, kMax, kAvg, kAnd, kOr, kXor };

// Null if the type has no such reduction. Every instruction set gives the same bits.
Kernel find_kernel(ReduceOp op, uint16_t dtype);

// Turns the sums that kAvg's kernel leaves into averages. Integers round towards zero.
void divide(uint16_t dtype, std::byte* data, size_t bytes, int divisor);

}  // namespace ranklink
