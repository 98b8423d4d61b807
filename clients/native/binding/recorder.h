// The page in which a rank shows its daemon what it is doing. docs/wire.md gives the layout.
// The GIL covers every call. The daemon expects torn reads, so these are plain stores.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/mapping.h"
#include "progress/transfer_times.h"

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

  Recorder() { page().version = 1; }

  // Returns the operation's number.
  uint64_t begin(OperationKind kind, int peer, uint64_t tag, uint64_t bytes) {
    Page& page = this->page();
    if (kind == OperationKind::kSend || kind == OperationKind::kPut) page.bytes_out += bytes;
    if (kind == OperationKind::kRecv || kind == OperationKind::kGet) page.bytes_in += bytes;
    if (kind >= OperationKind::kAllReduce) page.bytes_out += bytes;
    ++operations_;
    page.history[operations_ % kHistory] = {operations_, coarse_nanoseconds(), tag, bytes, peer,
                                            kind};
    return page.operations = operations_;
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
    uint64_t operations;
    uint64_t failures;
    uint64_t bytes_out;
    uint64_t bytes_in;
    uint64_t collectives;
    alignas(64) Entry history[kHistory];
    alignas(1024) TransferTimes transfer_times;
    alignas(4096) std::byte waits[kWaitsBytes];
  };
  static_assert(sizeof(Entry) == 40 && offsetof(Page, transfer_times) == 3072 &&
                sizeof(Page) == 8192);

  Page& page() { return *reinterpret_cast<Page*>(mapping_.data()); }

  Fd file_ = create_memfd("page-of-ranklink", sizeof(Page));
  Mapping mapping_{file_, sizeof(Page)};
  uint64_t operations_ = 0;
};

}  // namespace ranklink
