// What a channel needs from whatever carries its bytes. The channel's lock covers every call, and
// none of them blocks.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/clock.h"
#include "transport/sink.h"

namespace ranklink {

// Local memory that a peer may put to and get from.
struct Region {
  std::byte* data;
  uint64_t size;
  int memfd = -1;  // Set if the peer can map it.
};

// A piece of a one-sided transfer: local bytes, and their offset in the peer's region.
struct Extent {
  std::byte* local;
  uint64_t offset;
  uint64_t length;
};

// A position in a list of extents.
class Cursor {
 public:
  bool at_end(std::span<const Extent> extents) const { return index_ == extents.size(); }
  // In a list that has one extent, of this length.
  uint64_t position(uint64_t length) const { return index_ == 0 ? used_ : length; }

  // Steps over the next piece, of at most `limit` bytes, and returns it.
  Extent next(std::span<const Extent> extents, uint64_t limit) {
    const Extent& extent = extents[index_];
    const Extent piece{extent.local + used_, extent.offset + used_,
                       std::min(limit, extent.length - used_)};
    used_ += piece.length;
    if (used_ == extent.length) {
      ++index_;
      used_ = 0;
    }
    return piece;
  }

 private:
  size_t index_ = 0;
  uint64_t used_ = 0;
};

enum class Direction { kPut, kGet };
enum class Outcome { kCopied, kNotPossible };

// Copies that need no work from the peer. They are only ever a short cut: whenever one is not
// possible, the channel sends frames instead.
class DirectAccess {
 public:
  static constexpr size_t kMaxExtents = 1024;  // IOV_MAX

  virtual ~DirectAccess() = default;

  virtual void grant(uint64_t token, const Region& region) = 0;
  // Stops new copies. True once none is in flight; until then, call it again.
  virtual bool revoke(uint64_t token) = 0;
  // The same for every region, and for buffers that the peer was invited to pull.
  virtual bool revoke_all() = 0;
  // While they are not allowed, the peer discards what it pulls, and asks for frames.
  virtual void allow_pulls(bool allowed) = 0;

  // The extents are some of a transfer of `whole` bytes.
  virtual Outcome copy(Direction direction, uint64_t token, std::span<const Extent> extents,
                       uint64_t whole) = 0;
  // Reads from a send buffer that the peer has offered.
  virtual Outcome pull(std::byte* into, uint64_t address, uint64_t length, uint64_t whole) = 0;
};

// The same short cut, taken by a NIC in its own time.
class RemoteAccess {
 public:
  enum class Use { kRegion, kMessage };
  // The peer can reach some memory by these keys, until this is destroyed.
  struct Exposure {
    virtual ~Exposure() = default;
    std::string keys;
  };

  virtual ~RemoteAccess() = default;

  // Throws if the memory cannot be registered.
  virtual std::unique_ptr<Exposure> expose(const std::byte* data, uint64_t size, Use use) = 0;
  // False if it is not possible. Otherwise the extents must last until they are collected.
  virtual bool start(Direction direction, std::string_view keys,
                     std::span<const Extent> extents) = 0;
  // The outcome of the oldest transfer, if it has ended.
  virtual std::optional<Outcome> collect() = 0;
  // Ends every transfer now, with no outcome.
  virtual void abort() = 0;
};

// How long the peer's kernel has not been heard from, and how many packets were sent to it again
// or as probes in that time. The kernel answers even if the peer is frozen and its window is full.
struct Silence {
  Duration length = {};
  unsigned unanswered = 0;
};

// A reliable, ordered byte stream to one peer.
class Transport {
 public:
  virtual ~Transport() = default;

  // Both return the bytes moved, which may be 0. When the peer is gone and all that it wrote has
  // been read, read() throws a kHangup failure. A 0 from read() is final only if it comes twice.
  virtual size_t write(std::span<const iovec> pieces) = 0;
  virtual size_t read(Sink& sink, size_t size) = 0;

  // Whether what was written will reach the peer even if this end closes now.
  virtual bool delivered() = 0;
  virtual Silence silence() { return {}; }

  // The descriptor to watch, and what to call when it has events.
  virtual int fd() const = 0;
  virtual void on_event() = 0;
  // Says that a thread is polling. Returns the epoll events that must be watched nonetheless.
  virtual uint32_t start_polling() = 0;
  // Says that no thread will poll. Returns the epoll events that then signal work, or 0 if there
  // is work already.
  virtual uint32_t stop_polling(bool writing) = 0;

  // Whether those events will still come. A call made in between may have used one up.
  virtual bool is_armed() const = 0;

  // Messages up to this size are sent without waiting for their receive.
  virtual size_t eager_limit() const = 0;
  // Null if there is none.
  virtual DirectAccess* direct() { return nullptr; }
  virtual RemoteAccess* remote() { return nullptr; }
};

}  // namespace ranklink
