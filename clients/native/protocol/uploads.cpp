#include "protocol/uploads.h"

#include <algorithm>

namespace ranklink {
namespace {

// Each copy costs Python some microseconds, however small it is.
constexpr size_t kMaxUploads = 1024;

}  // namespace

void Uploads::collect() {
  std::optional<Failure> failure;
  for (; !empty() && state_.device->has_ended(*copies_.front().copy); copies_.pop_front()) {
    const auto& [copy, request, region] = copies_.front();
    bytes_ -= copy->from.size;
    if (!failure) failure = copy->failure();
    if (!request) continue;
    if (copy->failure()) request->fail(*copy->failure());
    if (--request->uploading == 0 && request->has_arrived && !request->done()) request->complete();
  }
  if (failure) throw *failure;
}

// Once the pinned pool is used up, a channel has only one copy at a time.
bool Uploads::has_room() const {
  return empty() || (bytes_ < kMaxStagedBytes && copies_.size() < kMaxUploads &&
                     copies_.back().copy->host.is_pinned);
}

bool Uploads::writes(uint64_t region) const {
  return std::ranges::any_of(copies_, [&](const Upload& each) {
    return !each.copy->done() && !each.request && (region == kEveryRegion || each.region == region);
  });
}

}  // namespace ranklink
