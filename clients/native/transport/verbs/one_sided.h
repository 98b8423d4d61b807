#pragma once

#include <deque>

#include "transport/verbs/path.h"
#include "transport/verbs/registrar.h"

namespace ranklink {

// The RDMA reads and writes of one channel. They take effect in order, are striped over the rails
// when they are large, and start again when a path is lost or comes back.
class OneSided final : public RemoteAccess {
 public:
  struct Rail {
    std::shared_ptr<Path> path;
    uint32_t weight;
  };

  // What the peer's NICs take. The defaults are safe until it has said.
  struct PeerLimits {
    uint64_t largest_message = Slots::kBytes;
    bool is_relaxed = true;  // Writes to its memory can land out of order.
  };

  // abort() calls `drain_failed` after it has marked paths as failed.
  OneSided(const std::vector<Rail>& rails, std::function<void()> drain_failed);

  bool reaches_devices() const override { return false; }
  std::unique_ptr<Exposure> expose(Buffer buffer, Use use) override;
  void revoke(std::unique_ptr<Exposure> exposure) override;
  bool start(Direction direction, std::string_view keys, std::span<const Extent> extents) override;
  std::optional<Outcome> collect() override;
  void abort() override;

  void set_peer(PeerLimits peer) { peer_ = peer; }
  bool has_transfers() const { return !transfers_.empty(); }
  bool has_outcome() const { return !transfers_.empty() && transfers_.front().outcome; }
  void on_chain_done(size_t path, uint32_t number);
  // Posts as many work requests as the send queues have room for.
  void advance();
  // The paths in `lost` have been drained. Nothing is posted until the peer has drained them too.
  void pause(uint32_t lost);
  void resume() { is_paused_ = false; }

 private:
  // A buffer's address, and its remote key on each path whose bit is set in `paths`.
  struct Keys {
    uint64_t address;
    uint32_t paths;
    std::array<uint32_t, kMaxPaths> remote;
  };
  struct Transfer {
    Direction direction;
    Keys keys;
    std::span<const Extent> extents;
    uint64_t bytes;
    Buffer local;  // Covers every extent.
    // A small transfer saves a registration: it goes inline, or else through this.
    std::shared_ptr<Path::Bounce> bounce;
    Registrar::ByPath registered;

    Cursor cursor;
    size_t queue = 0;   // Which queue pair takes the next bytes,
    uint64_t left = 0;  // and how many.
    size_t chains = 0;
    bool is_started = false;
    bool is_exclusive = false;  // No other transfer may be in flight beside it.
    std::optional<Outcome> outcome;
  };
  // Work requests that were posted together, and give one completion.
  struct Chain {
    Transfer* transfer;
    size_t length;
  };
  struct Queue {
    size_t path;
    uint32_t number;  // Among its path's queue pairs.
    uint32_t weight;
    std::deque<Chain> chains;
    size_t posted = 0;
  };

  Path& path_of(const Queue& queue) const { return *rails_[queue.path].path; }
  uint32_t paths_in_use() const;
  void choose_queues();
  bool is_idle() const;
  bool must_flush() const;
  bool can_copy(Transfer& transfer) const;
  bool register_locally(Transfer& transfer) const;
  bool begin(Transfer& transfer, const Transfer* before);
  bool post(Transfer& transfer);
  void next_queue(Transfer& transfer) const;
  void describe(const Transfer& transfer, const Queue& queue, const Extent& piece, size_t index);
  size_t end_chain(const Transfer& transfer, const Queue& queue, size_t length);

  const Registrar registrar_;
  const std::vector<Rail>& rails_;
  const std::function<void()> drain_failed_;
  PeerLimits peer_;
  uint32_t lost_ = 0;
  bool is_paused_ = false;
  bool must_restart_ = false;
  std::vector<Queue> queues_;
  std::deque<Transfer> transfers_;
  size_t first_unposted_ = 0;
  std::vector<ibv_send_wr> work_;
  std::vector<ibv_sge> pieces_;
};

}  // namespace ranklink
