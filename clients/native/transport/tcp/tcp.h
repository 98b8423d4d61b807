#pragma once

#include <memory>
#include <vector>

#include "base/fd.h"
#include "transport/transport.h"

namespace ranklink {

// The socket is already connected.
std::unique_ptr<Transport> open_tcp(Fd socket);

struct Rail {
  Fd socket;
  uint32_t weight;
};

// One stream over TCP connections, which both ends list in the same order with the same weights.
std::unique_ptr<Transport> open_rails(std::vector<Rail> rails);

}  // namespace ranklink
