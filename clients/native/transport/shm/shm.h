#pragma once

#include <memory>

#include "base/fd.h"
#include "transport/polling_flag.h"
#include "transport/shm/direct.h"
#include "transport/transport.h"

namespace ranklink {

// The memfd and the socket come from the daemon. `side` is 0 at the lower rank and 1 at the higher.
std::unique_ptr<Transport> open_shm(const Fd& memfd, Fd socket, int side,
                                    const PollingFlag& polling_flag, DowngradeHandler on_downgrade);

}  // namespace ranklink
