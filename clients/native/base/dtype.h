// An element type in 16 bits: DLPack's type code, then the size in bytes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

namespace ranklink {

enum class TypeCode : uint8_t {
  kInt = 0,
  kUint = 1,
  kFloat = 2,
  kBfloat = 4,
  kComplex = 5,
  kBool = 6,
  kFirstHashed = 128,  // From here on, a code is the hash of an opaque type's format.
};

constexpr uint16_t make_dtype(TypeCode code, size_t bytes) {
  // A type wider than 255 bytes, such as a record, is counted in bytes.
  return static_cast<uint16_t>(static_cast<unsigned>(code) << 8 | (bytes <= 0xff ? bytes : 1));
}

constexpr size_t element_bytes(uint16_t dtype) { return std::max(dtype & 0xff, 1); }

inline std::string dtype_name(uint16_t dtype) {
  constexpr const char* kNames[] = {"int", "uint", "float", "opaque", "bfloat", "complex"};
  const unsigned code = dtype >> 8;
  const std::string bits = std::to_string(8 * element_bytes(dtype));
  if (code == static_cast<unsigned>(TypeCode::kBool)) return "bool";
  if (code >= static_cast<unsigned>(TypeCode::kFirstHashed)) {
    return "opaque" + bits + " with format hash " + std::to_string(code);
  }
  if (code < std::size(kNames)) return kNames[code] + bits;
  return "DLPack type " + std::to_string(code) + " of " + bits + " bits";
}

}  // namespace ranklink
