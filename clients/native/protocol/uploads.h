// Bytes that have arrived on a channel, and are being copied to a device.
#pragma once

#include "protocol/channel_state.h"
#include "protocol/request.h"

namespace ranklink {

class Uploads {
 public:
  explicit Uploads(const ChannelState& state) : state_(state) {}

  // The copy is for a request's buffer, or else for the region that has this token.
  void add(DeviceCopyPtr copy, RequestPtr request, uint64_t region = 0) {
    if (request) ++request->uploading;
    bytes_ += copy->from.size;
    copies_.push_back({std::move(copy), std::move(request), region});
  }

  // Completes a request whose bytes have all arrived, as soon as they are on the device.
  static void complete(Request& request) {
    if (request.uploading == 0) [[likely]]
      return request.complete();
    request.has_arrived = true;
  }

  // Forgets the copies that have ended. If one has failed, its request fails, and this throws.
  void collect();

  bool empty() const { return copies_.empty(); }
  bool has_room() const;
  bool writes(uint64_t region) const;

 private:
  struct Upload {
    DeviceCopyPtr copy;
    RequestPtr request;
    uint64_t region;
  };

  const ChannelState& state_;
  pool::Deque<Upload> copies_;
  uint64_t bytes_ = 0;
};

}  // namespace ranklink
