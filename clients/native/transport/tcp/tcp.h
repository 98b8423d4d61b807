#pragma once

#include <memory>

#include "base/fd.h"
#include "transport/transport.h"

namespace ranklink {

// The socket is already connected.
std::unique_ptr<Transport> open_tcp(Fd socket);

}  // namespace ranklink
