#pragma once

#include <functional>
#include <memory>

#include "transport/transport.h"

namespace ranklink {

struct HealingReports {
  // The connection has failed, and the stream waits for another.
  std::function<void(const std::string& reason)> on_lost;
  // The peer has taken a new connection up.
  std::function<void()> on_resumed;
};

// A stream that can go on over a new connection. A connection is any byte stream, which fails when
// its read() throws kHangup or kCut. If the channel's first one is gone already, `is_first` is
// false.
std::unique_ptr<Transport> open_healing(std::unique_ptr<Transport> connection, bool is_first,
                                        HealingReports reports);

}  // namespace ranklink
