#pragma once

#include <memory>

#include "base/fd.h"
#include "transport/transport.h"

namespace ranklink {

// Over a socket that the daemons connected.
std::unique_ptr<Transport> open_tcp(Fd socket);

}  // namespace ranklink
