// Requests and their buffers.
#pragma once

#include <random>
#include <vector>

#include "protocol/request.h"

namespace ranklink::test {

using Bytes = std::vector<std::byte>;

inline const Failure kGivenUp{Code::kStale, "given up"};
constexpr uint64_t kSubgroup = 2;

inline Bytes pattern(size_t size, unsigned seed) {
  Bytes bytes(size);
  std::minstd_rand random(seed + 1);
  // An odd period shows a piece that has landed in the wrong place.
  constexpr size_t kPeriod = 251;
  for (size_t at = 0; at < std::min(size, kPeriod); ++at) bytes[at] = std::byte(random() >> 8);
  for (size_t at = kPeriod; at < size; at *= 2) {
    std::memcpy(&bytes[at], &bytes[0], std::min(at, size - at));
  }
  return bytes;
}

inline Buffer buffer_of(Bytes& bytes) { return host_buffer(bytes.data(), bytes.size()); }

// `key` is a tag or a token.
inline RequestPtr transfer(Op op, int peer, Bytes& buffer, uint64_t context = 0, uint64_t key = 0) {
  RequestPtr request = make_request(op, peer);
  request->context = context;
  request->key = key;
  request->whole = {buffer_of(buffer)};
  return request;
}

inline RequestPtr on_slot(Op op, int peer, int slot) {
  RequestPtr request = make_request(op, peer);
  request->slot = slot;
  return request;
}

inline bool has_succeeded(const RequestPtr& request) {
  return request->done() && !request->failure;
}

inline bool has_failed(const RequestPtr& request, Code code) {
  return request->done() && request->failure && request->failure->code == code;
}

}  // namespace ranklink::test
