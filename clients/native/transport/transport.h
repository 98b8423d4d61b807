// The interface of a transport. The channel's lock covers every call, and no call blocks.
#pragma once

#include <algorithm>
#include <bitset>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/mapping.h"
#include "transport/sink.h"

namespace ranklink {

// The most pieces in one write or direct copy. This is IOV_MAX.
constexpr size_t kMaxPieces = 1024;

// No region has this token.
constexpr uint64_t kEveryRegion = 0;

// Local memory that a peer may put to and get from.
struct Region {
  Buffer buffer;
  int memfd = -1;  // Set if the peer can map the memory.
};

// A piece of a put or get: local bytes, and their offset in the peer's region.
struct Extent {
  Buffer local;
  uint64_t offset;
};

// A position in a list of extents.
class Cursor {
 public:
  bool at_end(std::span<const Extent> extents) const { return index_ == extents.size(); }
  // The bytes passed so far, if the list is one extent of this length.
  uint64_t position(uint64_t length) const { return index_ == 0 ? used_ : length; }

  // Steps over the next piece, of at most `limit` bytes, and returns it.
  Extent next(std::span<const Extent> extents, uint64_t limit) {
    const auto& [local, offset] = extents[index_];
    const Extent piece{local.slice(used_, std::min(limit, local.size - used_)), offset + used_};
    used_ += piece.local.size;
    if (used_ == local.size) {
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

// Optional: the calling thread copies to and from the peer's memory. Whenever a copy is not
// possible, the channel sends frames instead.
class DirectAccess {
 public:
  // A copy holds the channel's lock and delays a revocation. This many take under a millisecond.
  static constexpr uint64_t kMaxBytes = 4 << 20;

  virtual ~DirectAccess() = default;

  virtual void grant(uint64_t token, const Region& region) = 0;
  // Stops the peer's new copies. True once none is in flight; until then, call it again.
  virtual bool revoke(uint64_t token) = 0;
  // The same for every region, and for the send buffers that are on offer.
  virtual bool revoke_all() = 0;
  // The same, and the peer gives up its copies too once interrupt_copies() reaches it.
  virtual bool fence() = 0;
  // While pulls are not allowed, the peer discards what it has pulled, and asks for frames.
  virtual void allow_pulls(bool allowed) = 0;

  // Each copies one part of a request whose size is `total`.
  virtual Outcome copy(Direction direction, uint64_t token, std::span<const Extent> extents,
                       uint64_t total) = 0;
  // Reads from a send buffer that the peer has offered.
  virtual Outcome pull(Buffer into, uint64_t address) = 0;
  // Whether one of the peer's callers is waiting, on a core of its own.
  virtual bool is_peer_polling() const = 0;

  // Offers the peer the memory of the group with this context. The offer may get lost.
  virtual void share(uint64_t context, const Fd& file, size_t size) = 0;
  virtual std::optional<Mapping> take_shared(uint64_t context) = 0;
  // Makes the peer's progress thread poll.
  virtual void wake() = 0;
};

// Optional: a NIC copies to and from the peer's memory, asynchronously. Here too the channel falls
// back to frames.
class RemoteAccess {
 public:
  // kDeviceMessage is part of a collective on a device, though its own buffer may be host scratch.
  enum class Use { kRegion, kMessage, kDeviceMessage };
  // The peer's NIC can reach a buffer with these keys. Destroy this only once the peer has said
  // that it is done with them, since they may go on working. Otherwise pass it to revoke().
  struct Exposure {
    virtual ~Exposure() = default;
    std::string keys;
  };

  virtual ~RemoteAccess() = default;

  // If not, expose() and start() are given only host buffers. A device buffer comes here only once
  // the work on its stream has ended.
  virtual bool reaches_devices() const = 0;
  // Throws if the buffer cannot be registered.
  virtual std::unique_ptr<Exposure> expose(Buffer buffer, Use use) = 0;
  // The peer's NIC loses access now. A region's is revoked only when its channel has ended.
  virtual void revoke(std::unique_ptr<Exposure>) {}
  // False if the transfer is not possible. Otherwise the extents must last until it is collected.
  virtual bool start(Direction direction, std::string_view keys,
                     std::span<const Extent> extents) = 0;
  // The outcome of the oldest transfer, if it has ended.
  virtual std::optional<Outcome> collect() = 0;
  // Ends every transfer now, with no outcome.
  virtual void abort() = 0;
};

// A bit for each piece of a write.
using LentPieces = std::bitset<kMaxPieces>;

// Optional: the stream outlives its connection. It keeps what it has written until the peer has
// read that, and moves nothing between a connection's failure and the next connection.
class Healing {
 public:
  virtual ~Healing() = default;

  // As Transport::write(), but it keeps the lent pieces in place, and copies only the others.
  virtual size_t write(std::span<const Buffer> pieces, const LentPieces& lent) = 0;
  // The position in the stream up to which it has finished with the lent pieces.
  virtual uint64_t returned() const = 0;
  // Finishes with them all, by copying.
  virtual void return_all() = 0;
  // Writes what is due even if the channel has nothing new. Returns whether that made progress.
  virtual bool flush() = 0;

  // While this holds, no event will come and stop_polling() must not be called.
  virtual bool is_disconnected() const = 0;
  // Goes on over the connection of a transport of the same kind, which has not been used.
  virtual void take_connection(Healing& successor) = 0;
  // No other connection will come, so read() reports the failure of this one.
  virtual void stop() = 0;
};

// How long the peer's kernel has not been heard from, and how many retransmissions and probes were
// sent in that time. The kernel answers even if the peer is frozen and its window is full.
struct Silence {
  Duration length = {};
  unsigned unanswered = 0;
};

// A reliable, ordered byte stream to one peer. It is given only host buffers.
class Transport {
 public:
  virtual ~Transport() = default;

  // Both return how many bytes they moved, which may be 0. The stream is surely empty only when
  // read() has returned 0 twice running. Once the peer is gone and all its bytes have been read,
  // read() throws a kHangup failure.
  virtual size_t write(std::span<const Buffer> pieces) = 0;
  virtual size_t read(Sink& sink, size_t size) = 0;

  // Whether the bytes written will reach the peer even if this end closes now.
  virtual bool delivered() = 0;
  virtual Silence silence() { return {}; }

  // The descriptor that the worker watches, and what it calls when there are events.
  virtual int fd() const = 0;
  virtual void on_event() {}
  // A thread will poll. Returns the epoll events that must be watched even so.
  virtual uint32_t start_polling() { return 0; }
  // No thread will poll. Returns the epoll events that will signal work, or 0 if there is work
  // already. `writing` says that the channel has bytes to write.
  virtual uint32_t stop_polling(bool writing) = 0;
  // Whether those events will still come. A later call may have consumed the wake-up.
  virtual bool is_armed() const { return true; }

  // The largest eager message.
  virtual size_t eager_limit() const = 0;
  virtual DirectAccess* direct() { return nullptr; }
  virtual RemoteAccess* remote() { return nullptr; }
  virtual Healing* healing() { return nullptr; }
};

}  // namespace ranklink
