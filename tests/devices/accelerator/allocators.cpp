#include "allocators.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>
#include <map>
#include <set>
#include <vector>

#include "memory.h"

namespace sim {
namespace {

// The sizes that PyTorch's CUDA allocator uses.
constexpr size_t kMiB = 1 << 20;
constexpr size_t kSliceUnit = 512;
constexpr size_t kLargestSmallSlice = kMiB;
constexpr size_t kSegmentUnit = 2 * kMiB;
constexpr size_t kLargestSharingSlice = 10 * kMiB;
constexpr size_t kSharedSegment = 20 * kMiB;

constexpr size_t kPage = 4096;

std::atomic<int64_t> device_limit = std::numeric_limits<int64_t>::max();
std::atomic<int64_t> pinned_limit = std::numeric_limits<int64_t>::max();

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

struct Segment {
  size_t size;
  Stream* stream;
  bool is_small;
};

struct Slice {
  char* segment;
  size_t size;
  bool is_free = false;
  std::set<Stream*> other_streams = {};
};

class CachingAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override;

  void copy_data(void* to, const void* from, size_t size) const override {
    copy_on_device(Stream::current(current_device), to, from, size);
  }

  bool initialized() override { return true; }

  // Like cudaFree, this waits for the whole device.
  void emptyCache(c10::MempoolId_t) override {
    for (int device = 0; device < device_count; ++device) {
      if (getDeviceStats(device).reserved_bytes[0].current) synchronize_device(device);
    }
    std::lock_guard lock(mutex_);
    collect();
    std::erase_if(segments_, [&](const auto& entry) {
      auto& [address, segment] = entry;
      auto slice = slices_.find(address);
      if (!slice->second.is_free || slice->second.size < segment.size) return false;
      free_.erase(key_of(slice));
      slices_.erase(slice);
      stats_[segment.stream->device()].reserved_bytes[0].decrease(segment.size);
      sim_free(address);
      return true;
    });
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record(data, Stream::at(stream.device_index(), stream.id()));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    return stats_.at(device);
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    stats_.at(device).allocated_bytes[0].reset_accumulated();
    stats_.at(device).reserved_bytes[0].reset_accumulated();
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    stats_.at(device).allocated_bytes[0].reset_peak();
    stats_.at(device).reserved_bytes[0].reset_peak();
  }

  void record(const c10::DataPtr& data, Stream& stream) {
    ++counters[kRecordStreamCalls];
    std::lock_guard lock(mutex_);
    auto slice = slices_.find(static_cast<char*>(data.get()));
    if (slice != slices_.end() && segments_.at(slice->second.segment).stream != &stream) {
      slice->second.other_streams.insert(&stream);
    }
  }

  void free(char* address) {
    std::lock_guard lock(mutex_);
    Slice& slice = slices_.at(address);
    stats_[segments_.at(slice.segment).stream->device()].allocated_bytes[0].decrease(slice.size);
    std::vector<Event> uses;
    try {
      for (Stream* stream : slice.other_streams) uses.push_back(stream->record());
    } catch (const c10::Error&) {
      return;  // A broken device has no use for it.
    }
    slice.other_streams.clear();
    in_use_.emplace_back(address, std::move(uses));
  }

  void list_segments(void (*report)(int device, int stream, void* address, size_t size)) {
    std::unique_lock lock(mutex_);
    auto segments = segments_;
    lock.unlock();
    for (auto& [address, segment] : segments) {
      report(segment.stream->device(), segment.stream->id(), address, segment.size);
    }
  }

 private:
  using Slices = std::map<char*, Slice>;
  // A stream's smallest slice that fits comes first.
  using Key = std::tuple<Stream*, bool, size_t, char*>;

  Key key_of(Slices::iterator slice) {
    const Segment& segment = segments_.at(slice->second.segment);
    return {segment.stream, segment.is_small, slice->second.size, slice->first};
  }

  Slices::iterator take(Stream& stream, size_t size) {
    bool is_small = size <= kLargestSmallSlice;
    auto fit = free_.lower_bound({&stream, is_small, size, nullptr});
    if (fit != free_.end() && std::get<0>(*fit) == &stream && std::get<1>(*fit) == is_small) {
      auto slice = slices_.find(std::get<3>(*fit));
      free_.erase(fit);
      slice->second.is_free = false;
      return slice;
    }
    bool shares = !is_small && size < kLargestSharingSlice;
    size_t total = shares ? kSharedSegment : round_up(size, kSegmentUnit);
    auto* address = static_cast<char*>(sim_allocate(total, stream.device()));
    TORCH_CHECK_WITH(OutOfMemoryError, address, "simulated device out of memory");
    stats_[stream.device()].reserved_bytes[0].increase(total);
    segments_.emplace(address, Segment{total, &stream, is_small});
    return slices_.emplace(address, Slice{address, total}).first;
  }

  void give_back(Slices::iterator slice) {
    auto joins = [&](Slices::iterator other) {
      return other->second.is_free && other->second.segment == slice->second.segment &&
             free_.erase(key_of(other));
    };
    if (auto next = std::next(slice); next != slices_.end() && joins(next)) {
      slice->second.size += next->second.size;
      slices_.erase(next);
    }
    if (slice != slices_.begin() && joins(std::prev(slice))) {
      std::prev(slice)->second.size += slice->second.size;
      slice = std::prev(slices_.erase(slice));
    }
    slice->second.is_free = true;
    free_.insert(key_of(slice));
  }

  void collect() {
    std::erase_if(in_use_, [&](const auto& entry) {
      if (!std::ranges::all_of(entry.second, &Event::has_passed)) return false;
      give_back(slices_.find(entry.first));
      return true;
    });
  }

  std::mutex mutex_;
  std::map<char*, Segment> segments_;
  Slices slices_;
  std::set<Key> free_;
  // Freed slices, with the points in other streams that they wait for.
  std::vector<std::pair<char*, std::vector<Event>>> in_use_;
  std::array<c10::CachingDeviceAllocator::DeviceStats, kMostDevices> stats_;
};

// Neither allocator is ever destroyed, since tensors and streams may outlive static objects.
CachingAllocator& caching = *new CachingAllocator;

c10::DataPtr CachingAllocator::allocate(size_t wanted) {
  c10::Device device(c10::kPrivateUse1, current_device);
  if (wanted == 0) return {nullptr, device};
  size_t size = round_up(wanted, kSliceUnit);
  Stream& stream = Stream::current(current_device);
  std::lock_guard lock(mutex_);
  auto& allocated = stats_[current_device].allocated_bytes[0];
  TORCH_CHECK_WITH(OutOfMemoryError, allocated.current + static_cast<int64_t>(size) <= device_limit,
                   "simulated device out of memory. Tried to allocate ", wanted, " bytes");
  collect();
  auto slice = take(stream, size);
  if (size_t rest = std::exchange(slice->second.size, size) - size) {
    give_back(slices_.emplace(slice->first + size, Slice{slice->second.segment, rest}).first);
  }
  allocated.increase(size);
  auto free = [](void* address) { caching.free(static_cast<char*>(address)); };
  return {slice->first, slice->first, free, device};
}

// A queued copy has a share in its block, so the block is not reused under it.
class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t wanted) override {
    if (wanted == 0) return {nullptr, c10::Device(c10::kCPU)};
    // PyTorch's own rounds up so too.
    int64_t size = std::bit_ceil(wanted);
    std::lock_guard lock(mutex_);
    void* address = counters[kPinnedBytes] + size <= pinned_limit
                        ? std::aligned_alloc(kPage, round_up(size, kPage))
                        : nullptr;
    if (!address) raise("out of memory, pinning " + std::to_string(size) + " bytes");
    ++counters[kPinnedAllocations];
    counters[kPeakPinnedBytes] =
        std::max<int64_t>(counters[kPeakPinnedBytes], counters[kPinnedBytes] += size);
    auto* share = new Share(address, [this, size](void* address) {
      std::lock_guard lock(mutex_);
      blocks_.erase(static_cast<char*>(address));
      counters[kPinnedBytes] -= size;
      std::free(address);
    });
    blocks_[static_cast<char*>(address)] = {size, *share};
    auto drop = [](void* share) { delete static_cast<Share*>(share); };
    return {address, share, drop, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  std::shared_ptr<void> find(const char* address) {
    std::lock_guard lock(mutex_);
    auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin()) return nullptr;
    auto& [start, block] = *std::prev(after);
    return address < start + block.first ? block.second.lock() : nullptr;
  }

 private:
  using Share = std::shared_ptr<void>;

  std::mutex mutex_;
  std::map<const char*, std::pair<size_t, std::weak_ptr<void>>> blocks_;
};

PinnedAllocator& pinned = *new PinnedAllocator;

}  // namespace

c10::Allocator* device_allocator() { return &caching; }

void record_stream(const c10::DataPtr& data, Stream& stream) { caching.record(data, stream); }

void* alias_of(const void* address, size_t size) {
  void* alias = sim_alias(address, size);
  if (!alias && size) raise("an illegal memory access was encountered");
  return alias;
}

void copy_on_device(Stream& stream, void* to, const void* from, size_t size) {
  if (size == 0) return;
  stream.queue([to = alias_of(to, size), from = alias_of(from, size),
                transfer = Transfer(stream, kOnDevice, size)] { transfer.move(to, from); });
}

c10::Allocator* pinned_allocator() { return &pinned; }

std::shared_ptr<void> pinned_block(const void* address) {
  return pinned.find(static_cast<const char*>(address));
}

// The controls, which __init__.py describes.
extern "C" {

void sim_limit_memory(int64_t device_bytes, int64_t pinned_bytes) {
  device_limit = device_bytes;
  pinned_limit = pinned_bytes;
}

void sim_list_segments(void (*report)(int, int, void*, size_t)) { caching.list_segments(report); }
}

}  // namespace sim
