#include "collective/kernels.h"

#include <limits>
#include <type_traits>

#include "base/dtype.h"
#include "collective/floats.h"

namespace ranklink {
namespace {

template <class T>
concept Narrow = requires(T value) { value.widen(); };

template <ReduceOp op, class T>
[[gnu::always_inline]] inline T apply(T a, T b) {
  if constexpr (Narrow<T>) {
    return T::narrow(apply<op>(a.widen(), b.widen()));
  } else if constexpr (std::is_floating_point_v<T>) {
    // Which NaN comes out of the hardware depends on the order that the compiler chose.
    constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
    if constexpr (op == ReduceOp::kSum || op == ReduceOp::kProd) {
      const T result = op == ReduceOp::kSum ? a + b : a * b;
      return result == result ? result : kNan;
    } else {
      const T result = (op == ReduceOp::kMin ? b < a : b > a) ? b : a;
      return __builtin_isunordered(a, b) ? kNan : result;
    }
  } else {
    switch (op) {
      case ReduceOp::kSum:
        return a + b;
      case ReduceOp::kProd:
        return 1u * a * b;  // Unsigned, even after promotion.
      case ReduceOp::kMin:
        return std::min(a, b);
      case ReduceOp::kMax:
        return std::max(a, b);
      case ReduceOp::kAnd:
        return a & b;
      case ReduceOp::kOr:
        return a | b;
      default:
        return a ^ b;
    }
  }
}

// Elements may be unaligned. A 16-bit float is read as an integer, so that the loop vectorises.
template <class T>
[[gnu::always_inline]] inline T load(const std::byte* from) {
  std::conditional_t<Narrow<T>, uint16_t, T> value;
  std::memcpy(&value, from, sizeof value);
  return T{value};
}

template <class T>
[[gnu::always_inline]] inline void store(std::byte* into, T value) {
  if constexpr (Narrow<T>) {
    store(into, value.bits);
  } else {
    std::memcpy(into, &value, sizeof value);
  }
}

template <ReduceOp op, class T>
[[gnu::always_inline]] inline void loop(std::byte* out, const std::byte* left,
                                        const std::byte* right, size_t bytes) {
#pragma GCC ivdep
  for (size_t i = 0; i < bytes / sizeof(T); ++i) {
    const size_t at = i * sizeof(T);
    store(out + at, apply<op>(load<T>(left + at), load<T>(right + at)));
  }
}

template <ReduceOp op, class T>
void baseline(std::byte* out, const std::byte* left, const std::byte* right, size_t bytes) {
  loop<op, T>(out, left, right, bytes);
}

#ifdef __x86_64__
template <ReduceOp op, class T>
[[gnu::target("avx2")]] void with_avx2(std::byte* out, const std::byte* left,
                                       const std::byte* right, size_t bytes) {
  loop<op, T>(out, left, right, bytes);
}

template <ReduceOp op, class T>
[[gnu::target("avx512bw,avx512vl")]] void with_avx512(std::byte* out, const std::byte* left,
                                                      const std::byte* right, size_t bytes) {
  loop<op, T>(out, left, right, bytes);
}
#endif

template <ReduceOp op, class T>
Kernel best() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return with_avx512<op, T>;
  }
  if (__builtin_cpu_supports("avx2")) return with_avx2<op, T>;
#endif
  return baseline<op, T>;
}

// Signed integers wrap round as unsigned ones do, and bitwise operations need no element size.
template <class T, class Wrapping = T>
Kernel kernel_for(ReduceOp op) {
  constexpr bool kIsInteger = std::is_integral_v<T>;
  switch (op) {
    case ReduceOp::kSum:
    case ReduceOp::kAvg:
      return best<ReduceOp::kSum, Wrapping>();
    case ReduceOp::kProd:
      return best<ReduceOp::kProd, Wrapping>();
    case ReduceOp::kMin:
      return best<ReduceOp::kMin, T>();
    case ReduceOp::kMax:
      return best<ReduceOp::kMax, T>();
    case ReduceOp::kAnd:
      return kIsInteger ? best<ReduceOp::kAnd, uint8_t>() : nullptr;
    case ReduceOp::kOr:
      return kIsInteger ? best<ReduceOp::kOr, uint8_t>() : nullptr;
    case ReduceOp::kXor:
      return kIsInteger ? best<ReduceOp::kXor, uint8_t>() : nullptr;
    default:
      return nullptr;
  }
}

// Calls `visit` with a value of the element type. For a complex type, that is the type of one part.
template <class Visitor>
void with_type(uint16_t dtype, Visitor visit) {
  const auto among = [&]<class... T>(TypeCode code, size_t parts, T... values) {
    ((dtype == make_dtype(code, parts * sizeof(T)) ? visit(values) : void()), ...);
  };
  among(TypeCode::kInt, 1, int8_t{}, int16_t{}, int32_t{}, int64_t{});
  among(TypeCode::kUint, 1, uint8_t{}, uint16_t{}, uint32_t{}, uint64_t{});
  among(TypeCode::kFloat, 1, Float16{}, float{}, double{});
  among(TypeCode::kBfloat, 1, Bfloat16{});
  among(TypeCode::kComplex, 2, Float16{}, float{}, double{});
}

}  // namespace

Kernel find_kernel(ReduceOp op, uint16_t dtype) {
  if (dtype == make_dtype(TypeCode::kBool, 1)) {
    const bool is_any = op == ReduceOp::kSum || op == ReduceOp::kMax || op == ReduceOp::kOr;
    return kernel_for<uint8_t>(op == ReduceOp::kXor ? op : is_any ? ReduceOp::kOr : ReduceOp::kAnd);
  }
  const bool is_complex = dtype >> 8 == static_cast<unsigned>(TypeCode::kComplex);
  if (is_complex && op != ReduceOp::kSum && op != ReduceOp::kAvg) return nullptr;
  Kernel kernel = nullptr;
  with_type(dtype, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      kernel = kernel_for<T, std::make_unsigned_t<T>>(op);
    } else {
      kernel = kernel_for<T>(op);
    }
  });
  return kernel;
}

void divide(uint16_t dtype, std::byte* data, size_t bytes, int divisor) {
  with_type(dtype, [=]<class T>(T) {
    for (size_t i = 0; i < bytes / sizeof(T); ++i) {
      std::byte* at = data + i * sizeof(T);
      if constexpr (Narrow<T>) {
        store(at, T::narrow(load<T>(at).widen() / divisor));
      } else {
        store(at, static_cast<T>(load<T>(at) / divisor));
      }
    }
  });
}

}  // namespace ranklink
