// Runs a pass of a collective on host copies of its device operands.
//
// Each repeat of a pass touches one window of the operands. While it runs, later windows are copied
// out of the device and earlier ones are copied back, so each byte crosses at most once each way.
#pragma once

#include "collective/program.h"
#include "device/user.h"

namespace ranklink {

class PassMirror {
 public:
  PassMirror(DeviceUser& device, const Task& task, const Pass& pass);

  uint64_t window_bytes() const { return window_bytes_; }

  // Whether the next repeat's window is on the host. This and is_stored() throw a device's failure.
  bool load();
  // Where that window has these bytes. It is null if they are not on a device.
  std::optional<Buffer> find(AreaOffset where, uint64_t size) const;
  // For when that repeat has ended.
  void store();
  bool is_stored();

 private:
  struct Range {
    Area area;
    uint64_t offset;
    uint64_t size;
    uint64_t position;  // In the window's chunk.
  };
  struct Window {
    Chunk chunk;
    std::vector<DeviceCopyPtr> loads;
  };

  Buffer on_device(const Range& range, uint64_t repeat) const;
  static Chunk part(const Chunk& chunk, const Range& range);
  void collect_stores();

  DeviceUser& device_;
  const Task& task_;
  const Pass& pass_;
  std::vector<Range> ranges_;  // In order, and apart.
  uint64_t window_bytes_ = 0;
  uint64_t repeat_ = 0;  // That of the first window.
  std::deque<Window> windows_;
  std::deque<DeviceCopyPtr> stores_;
  uint64_t storing_bytes_ = 0;
};

}  // namespace ranklink
