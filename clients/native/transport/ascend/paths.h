// What an end's Server and Client share: their device, and which path they are on.
#pragma once

#include <mutex>

#include "transport/ascend/ascend.h"
#include "transport/ascend/blocks.h"

namespace ranklink::ascend {

class Paths {
 public:
  Paths(Settings settings, Report report)
      : settings(std::move(settings)), report_(std::move(report)) {}

  const Settings settings;

  uint32_t count() const { return settings.paths.size(); }
  // The first path that is not lost, or count().
  uint32_t current() const { return current_; }
  bool are_lost() const { return current() == count(); }
  // Gives up every path before `path`.
  void move_to(uint32_t path, const std::string& reason);
  std::string reason_for_move();

  // Says why some memory is staged. Only the first reason is reported.
  void note_staging(const std::string& reason);
  // For when the channel has gone.
  void stop_reporting();

  // The block of a device buffer, or null if the buffer must be staged.
  BlockPtr block_of(Buffer buffer);
  // Whether there is any way to tell which device the NIC is on.
  bool has_device() const;
  // Gives the calling thread that device's context, and describes the path's local NIC.
  EndpointDesc enter(uint32_t path);
  EndpointDesc remote_endpoint(uint32_t path, uint32_t physical_id) const;

 private:
  int find_device() const;

  std::atomic<uint32_t> current_ = 0;
  std::atomic<int> device_ = kNoDevice;
  std::mutex mutex_;
  Report report_;
  std::string reason_;
  bool has_noted_ = false;
};

}  // namespace ranklink::ascend
