// One core cannot copy as fast as memory allows, so long copies are shared with another thread.
#pragma once

#include <cstdint>
#include <functional>

namespace ranklink {

// Calls `part` for each number below `count`, in no set order, and returns when all have ended.
// The second thread takes parts only once it is awake, so the caller never waits for it to wake.
void on_two_cores(uint16_t count, const std::function<void(unsigned)>& part);

}  // namespace ranklink
