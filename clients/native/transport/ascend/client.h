// The transfers that this end starts. They go to the NIC in order, one batch at a time.
#pragma once

#include <deque>

#include "transport/ascend/connection.h"
#include "transport/ascend/half.h"

namespace ranklink::ascend {

class Client final : public Half {
 public:
  using Half::Half;

  // As in RemoteAccess.
  bool start(Direction direction, std::string_view keys, std::span<const Extent> extents);
  std::optional<Outcome> collect();
  // Returns once no transfer touches its buffer.
  void stop();

  // It is signalled when there is an outcome to collect.
  EventFd& outcomes() { return outcomes_; }

 private:
  struct Transfer {
    Direction direction;
    Keys keys;
    std::span<const Extent> extents;
    BlockPtr block;  // Null for host memory.
    Cursor done;

    uint64_t local_block() const { return block ? block->number : kStagingBlock; }
  };
  struct Batch {
    Direction direction;
    std::vector<OpDesc> operations;
    std::vector<Buffer> staged;      // Local host memory, as it lies in the staging block.
    std::vector<Piece> peer_staged;  // The same at the peer.
    std::vector<Piece> messages;     // Those whose last bytes are read from the peer's device.
    size_t finished = 0;             // How many transfers end in this batch.
    Cursor rest;                     // How far it takes the next.
  };

  void serve() override;
  void clean_up() override;
  void step(std::unique_lock<std::mutex>& lock);
  bool reaches(const Transfer& transfer) const;
  void connect(const Blocks& blocks);
  void disconnect();
  Batch next_batch() const;
  std::optional<Outcome> carry(const Batch& batch);
  bool await_nic(const Batch& batch);
  std::optional<Outcome> ask_to_copy(Kind kind, const std::vector<Piece>& pieces);
  std::optional<ControlMessage> ask(ControlMessage request, Kind answer);
  std::optional<ControlMessage> read_control();
  void end_all();

  EventFd outcomes_;

  // The lock covers these.
  std::deque<Transfer> pending_;
  std::deque<Outcome> ended_;
  bool is_copying_ = false;
  // A put or get that was not possible is offered again, and must then be declined.
  std::set<uint64_t> refused_regions_;
  std::set<uint64_t> refused_blocks_;

  // Only the thread uses these.
  Blocks blocks_;  // All that transfers have used, so that a new connection serves them too.
  std::optional<Connection> connection_;
  uint32_t path_ = 0;
  std::string failure_;  // Why the path before `path_` was left, until the peer has been told.
  uint64_t last_exposure_ = 0;  // The peer has tried to register those up to this one.
  bool is_attached_ = false;
  bool must_detach_ = false;
};

}  // namespace ranklink::ascend
