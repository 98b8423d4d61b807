// The page in which a rank shows its daemon what it is doing. docs/wire.md gives the layout.
// The GIL covers every call but add_wait. The daemon expects torn reads, so these are plain stores.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/mapping.h"
#include "base/timeline.h"
#include "progress/transfer_times.h"
#include "protocol/request.h"

namespace ranklink {

// The first six are numbered as in Op.
enum class OperationKind : uint8_t {
  kSend,
  kRecv,
  kPut,
  kGet,
  kNotify,
  kWait,
  kBarrier,
  kCreateChannel,
  kUpdateMem,
  kDestroy,
  kPlan,
  kAllReduce,  // The other collectives follow, as in Operation.
};

class Recorder {
 public:
  static constexpr size_t kWaitsBytes = 4096;

  Recorder() {
    page().version = 1;
    page().timeline_version = has_timeline_;
  }

  // Returns the operation's number.
  uint64_t begin(OperationKind kind, int peer, uint64_t tag, uint64_t bytes) {
    Page& page = this->page();
    if (kind == OperationKind::kSend || kind == OperationKind::kPut) page.bytes_out += bytes;
    if (kind == OperationKind::kRecv || kind == OperationKind::kGet) page.bytes_in += bytes;
    ++operations_;
    page.history[operations_ % kHistory] = {operations_, coarse_nanoseconds(), tag, bytes, peer,
                                            kind};
    return page.operations = operations_;
  }

  // As above. While the daemon reads the timeline, the request is also timed in that.
  uint64_t begin(OperationKind kind, Request& request) {
    const uint64_t number = begin(kind, request.peer, request.shown_tag(), request.size());
    const uint64_t now = page().history[number % kHistory].nanoseconds;
    if (!has_timeline_) return number;
    if (const uint64_t readings = page().timeline.readings(); readings != readings_) [[unlikely]] {
      readings_ = readings;
      timed_until_ = now + kTimedNanoseconds;
    }
    if (now < timed_until_) [[unlikely]] {
      request.time_in(&page().timeline, static_cast<uint8_t>(kind));
    }
    return number;
  }

  void add_collective_bytes(uint64_t out, uint64_t in) {
    page().bytes_out += out;
    page().bytes_in += in;
  }

  // Counts a wait that ends now. A time in which several threads waited counts once.
  void add_wait(Time since) {
    const Time now = Clock::now();
    const Time from = std::max(since, waited_until_.exchange(now, std::memory_order_relaxed));
    if (from >= now) return;
    page().waited.fetch_add(std::chrono::nanoseconds(now - from).count(),
                            std::memory_order_relaxed);
  }

  void end(uint64_t number, bool succeeded) {
    page().failures += !succeeded;
    Entry& entry = page().history[number % kHistory];
    if (entry.number == number) entry.outcome = succeeded ? Outcome::kOk : Outcome::kFailed;
  }

  void show_collectives(uint64_t entered) { page().collectives = entered; }

  void show_waits(std::span<const char> bytes) {
    std::memcpy(page().waits, bytes.data(), std::min(bytes.size(), kWaitsBytes));
  }

  TransferTimes& transfer_times() { return page().transfer_times; }
  uint64_t operations() const { return operations_; }
  int fd() const { return file_.get(); }
  void unshare() { file_ = {}; }

 private:
  static constexpr size_t kHistory = 64;
  // How long after a reading requests are still timed.
  static constexpr uint64_t kTimedNanoseconds = 2'000'000'000;

  enum class Outcome : uint8_t { kStarted, kOk, kFailed };
  struct Entry {
    uint64_t number;
    uint64_t nanoseconds;
    uint64_t tag;
    uint64_t bytes;
    int32_t peer;
    OperationKind kind;
    Outcome outcome;
  };
  struct Page {
    uint32_t version;
    uint32_t timeline_version;
    uint64_t operations;
    uint64_t failures;
    uint64_t bytes_out;
    uint64_t bytes_in;
    uint64_t collectives;
    std::atomic<uint64_t> waited;
    alignas(64) Entry history[kHistory];
    alignas(1024) TransferTimes transfer_times;
    alignas(4096) std::byte waits[kWaitsBytes];
    Timeline timeline;
  };
  static_assert(sizeof(Entry) == 40 && offsetof(Page, transfer_times) == 3072 &&
                offsetof(Page, timeline) == 8192);

  Page& page() { return *reinterpret_cast<Page*>(mapping_.data()); }

  // A rank with a low `ulimit -f` does without it.
  const bool has_timeline_ = largest_file() >= sizeof(Page);
  const size_t size_ = has_timeline_ ? sizeof(Page) : offsetof(Page, timeline);
  Fd file_ = create_memfd("page-of-ranklink", size_);
  Mapping mapping_{file_, size_};
  uint64_t operations_ = 0;
  uint64_t readings_ = 0;
  uint64_t timed_until_ = 0;
  std::atomic<Time> waited_until_ = {};
};

}  // namespace ranklink
