#pragma once

#include <cerrno>
#include <cstdint>
#include <string>
#include <system_error>

namespace ranklink {

// Close, Seal and Refuse frames carry these numbers.
enum class Code : uint32_t {
  kStated = 0,  // The text is a serialized ranklink.v1.Fault, which only Python reads.
  kInvalid = 1,
  kMismatch = 2,
  kStale = 3,
  kUnavailable = 4,
  kHangup = 5,    // The stream ended without a close frame.
  kProtocol = 6,  // The peer sent something that the framing forbids.
  kCut = 7,       // The network has stopped carrying the stream. No frame has this code.
};
constexpr Code kLastCode = Code::kProtocol;

// Thrown at once for a bad call, and stored in a request that fails later.
struct Failure {
  Code code;
  std::string text;
};

inline std::string describe_errno(int number) { return std::generic_category().message(number); }

inline Failure system_failure(const std::string& what) {
  const int number = errno;
  return {Code::kUnavailable, what + ": " + describe_errno(number)};
}

// Checks a length, offset or number that a peer has sent.
inline void require(bool holds, const char* violation) {
  if (!holds) [[unlikely]] {
    throw Failure{Code::kProtocol, violation};
  }
}

inline bool fits(uint64_t offset, uint64_t length, uint64_t size) {
  return offset <= size && length <= size - offset;
}

}  // namespace ranklink
