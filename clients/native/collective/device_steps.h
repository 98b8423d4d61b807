// The steps of a collective that compute on device memory, for a pass that has no PassMirror.
//
// Sends and receives then use the device's memory as it is, so that a NIC can reach it. The other
// steps copy their operands to the host, run the kernel there, and copy the result back.
#pragma once

#include "collective/program.h"
#include "device/user.h"
#include "protocol/request.h"

namespace ranklink {

class DeviceSteps {
 public:
  explicit DeviceSteps(DeviceUser& device) : device_(device) {}

  // For a copy, a combination or a division.
  void start(const Task& task, Step::Kind kind, Buffer target, Buffer left, Buffer right);
  // Gives the receive a buffer on the host, whose bytes are reduced once it completes.
  void start_reduction(const Task& task, const RequestPtr& receive, Buffer target, Buffer left);

  // Returns whether a step that waits for `after` may start. It throws a device's failure.
  bool allow(Step::After after);
  // The receives must have ended.
  void clear() { running_.clear(); }

 private:
  struct Input {
    Chunk host;
    DeviceCopyPtr load;
  };
  struct Running {
    const Task* task;
    Step::Kind kind;
    Buffer target;
    Input left;
    Input right;
    RequestPtr receive;
    DeviceCopyPtr store;
  };

  Input load(Buffer buffer);
  bool advance(Running& step);
  void compute(Running& step);

  DeviceUser& device_;
  std::vector<Running> running_;
};

}  // namespace ranklink
