#pragma once

#include <sys/types.h>

#include <bitset>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/mapping.h"
#include "transport/shm/control_socket.h"
#include "transport/transport.h"

namespace ranklink {

// Called at most once, with the reason why copies between the two processes must go through the
// ring.
using DowngradeHandler = std::function<void(std::string)>;

// Single copies between two processes on one machine: memcpy to a region that could be mapped,
// process_vm_readv and process_vm_writev otherwise.
class ShmDirect final : public DirectAccess {
 public:
  ShmDirect(Side& mine, Side& theirs, ControlSocket& socket, DowngradeHandler on_downgrade);

  void read_control_messages();

  void grant(uint64_t token, const Region& region) override;
  bool revoke(uint64_t token) override;
  bool revoke_all() override;
  bool fence() override;
  void allow_pulls(bool allowed) override;
  Outcome copy(Direction direction, uint64_t token, std::span<const Extent> extents,
               uint64_t total) override;
  Outcome pull(Buffer into, uint64_t address) override;
  bool is_peer_polling() const override;
  void share(uint64_t context, const Fd& file, size_t size) override;
  std::optional<Mapping> take_shared(uint64_t context) override;
  void wake() override { socket_.send({.kind = ControlMessage::kDoorbell}); }

 private:
  struct Mapped {
    uint64_t token;
    Mapping mapping;
  };

  void verify_pid(const ControlMessage& message);
  void map(const ControlMessage& message, const Fd& file);
  void unmap_revoked();
  std::optional<uint32_t> find_guard(uint64_t token);
  bool is_idle(uint32_t guard);
  Outcome copy_by_syscall(Direction direction, uint64_t base, std::span<const Extent> extents);
  void downgrade(const std::string& reason);

  Side& mine_;
  Side& theirs_;
  ControlSocket& socket_;
  DowngradeHandler on_downgrade_;

  const uint64_t pid_proof_;
  bool has_seen_pid_ = false;
  std::optional<Mapping> polling_flag_;
  pid_t peer_ = 0;  // 0 unless this process may read and write the peer's memory.

  std::unordered_map<uint64_t, uint32_t> granted_;  // This end's guards, by token.
  std::bitset<Side::kGuards> taken_;
  std::unordered_map<uint64_t, uint32_t> found_;  // The peer's guards, by token.
  std::unordered_map<uint32_t, Mapped> mapped_;   // The peer's regions, by guard.
  uint32_t last_mapped_ = 0;
  std::unordered_map<uint64_t, Mapping> shared_;  // By context, until they are taken.
};

}  // namespace ranklink
