#include "transport/shm/direct.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "base/failure.h"
#include "transport/polling_flag.h"
#include "transport/shm/fence.h"
#include "transport/shm/large_copy.h"

namespace ranklink {
namespace {

// From this size a transfer does not fit the cache, so it gains nothing from the ring.
constexpr uint64_t kLongBytes = 16 << 20;
// A socket with the smallest buffer that Linux allows is full with this many messages.
constexpr size_t kMessagesInFullSocket = 6;

// Groups' segments that have come, and wait for those groups' next collectives.
constexpr size_t kMaxShared = 1024;

// Keeps the owner from finishing a revocation while a copy is under way.
class GuardUse {
 public:
  explicit GuardUse(Guard& guard) : guard_(guard) { guard_.users.fetch_add(1); }
  ~GuardUse() { guard_.users.fetch_sub(1); }

 private:
  Guard& guard_;
};

uint64_t random_value() {
  std::random_device source;
  return uint64_t{source()} << 32 | source();
}

bool all_fit(std::span<const Extent> extents, uint64_t size) {
  return std::ranges::all_of(
      extents, [&](const Extent& extent) { return fits(extent.offset, extent.local.size, size); });
}

}  // namespace

ShmDirect::ShmDirect(Side& mine, Side& theirs, ControlSocket& socket, DowngradeHandler on_downgrade)
    : mine_(mine),
      theirs_(theirs),
      socket_(socket),
      on_downgrade_(std::move(on_downgrade)),
      pid_proof_(random_value()) {
  socket_.send({.kind = ControlMessage::kPid,
                .number = static_cast<uint32_t>(getpid()),
                .value = pid_proof_,
                .address = reinterpret_cast<uint64_t>(&pid_proof_)});
}

void ShmDirect::read_control_messages() {
  // Bounded, so that a peer that never stops writing cannot hold the channel's lock.
  size_t count = 0;
  for (; count < Side::kGuards; ++count) {
    const auto received = socket_.receive();
    if (!received) break;
    const ControlMessage& message = received->message;
    if (message.kind == ControlMessage::kPid) verify_pid(message);
    if (message.kind == ControlMessage::kMap || message.kind == ControlMessage::kUnmap)
      mapped_.erase(message.number);
    if (message.kind == ControlMessage::kPollingFlag && received->file) {
      polling_flag_.emplace(received->file, sizeof(PollingFlag::Flag));
    }
    if (message.kind == ControlMessage::kMap && received->file) map(message, received->file);
    if (message.kind == ControlMessage::kGroupSegment && received->file) {
      if (shared_.size() < kMaxShared)
        shared_.try_emplace(message.value, received->file, message.size);
    }
  }
  if (count >= kMessagesInFullSocket) unmap_revoked();
}

// An Unmap that found the socket full was dropped. The newest mapping's guard may not be set yet.
void ShmDirect::unmap_revoked() {
  std::erase_if(mapped_, [&](const auto& entry) {
    const auto& [guard, mapped] = entry;
    return guard != last_mapped_ && theirs_.guards[guard].token.load() != mapped.token;
  });
}

// A pid from another namespace names some other process here, so the value must match too.
void ShmDirect::verify_pid(const ControlMessage& message) {
  has_seen_pid_ = true;
  uint64_t seen = 0;
  const iovec local{&seen, sizeof seen};
  const iovec remote{reinterpret_cast<void*>(message.address), sizeof seen};
  const pid_t pid = static_cast<pid_t>(message.number);
  const ssize_t got = process_vm_readv(pid, &local, 1, &remote, 1, 0);
  if (got == sizeof seen && seen == message.value) {
    peer_ = pid;
  } else if (got < 0 && errno != ESRCH && errno != EFAULT) {
    downgrade(describe_errno(errno));
  } else if (!theirs_.closed.load()) {
    downgrade("the peer is in another PID namespace");
  }
}

void ShmDirect::downgrade(const std::string& reason) {
  peer_ = 0;
  if (const auto handler = std::exchange(on_downgrade_, nullptr)) {
    handler("large transfers take two copies, through the ring, since process_vm_readv fails: " +
            reason);
  }
}

bool ShmDirect::is_peer_polling() const {
  return polling_flag_ && reinterpret_cast<PollingFlag::Flag*>(polling_flag_->data())
                              ->load(std::memory_order_relaxed);
}

void ShmDirect::map(const ControlMessage& message, const Fd& file) {
  require(message.number < Side::kGuards, "a control message names a guard that does not exist");
  mapped_.emplace(message.number, Mapped{message.value, Mapping(file, message.size)});
  last_mapped_ = message.number;
}

void ShmDirect::grant(uint64_t token, const Region& region) {
  if (granted_.contains(token) || taken_.all()) return;
  uint32_t number = 0;
  while (taken_[number]) ++number;
  taken_.set(number);
  granted_.emplace(token, number);
  // Map is sent first, so that a peer that finds the guard finds the mapping too.
  if (region.memfd >= 0) {
    socket_.send({.kind = ControlMessage::kMap,
                  .number = number,
                  .value = token,
                  .size = region.buffer.size},
                 region.memfd);
  }
  Guard& guard = mine_.guards[number];
  guard.address.store(region.buffer.address());
  guard.size.store(region.buffer.size);
  guard.token.store(token);
}

bool ShmDirect::is_idle(uint32_t guard) {
  mine_.guards[guard].token.store(0);
  // A peer that died in mid-copy never lowers the count.
  return mine_.guards[guard].users.load() == 0 || socket_.is_peer_gone();
}

bool ShmDirect::revoke(uint64_t token) {
  const auto granted = granted_.find(token);
  if (granted == granted_.end()) return true;
  if (!is_idle(granted->second)) return false;
  socket_.send({.kind = ControlMessage::kUnmap, .number = granted->second});
  taken_.reset(granted->second);
  granted_.erase(granted);
  return true;
}

bool ShmDirect::revoke_all() {
  mine_.closed.store(1);
  bool idle = true;
  for (const auto& [token, guard] : granted_) idle &= is_idle(guard);
  return idle;
}

bool ShmDirect::fence() {
  mine_.fenced.store(1);
  return revoke_all();
}

void ShmDirect::allow_pulls(bool allowed) { mine_.closed.store(!allowed); }

std::optional<uint32_t> ShmDirect::find_guard(uint64_t token) {
  const auto found = found_.find(token);
  if (found != found_.end() && theirs_.guards[found->second].token.load() == token) {
    return found->second;
  }
  if (found_.size() > 2 * Side::kGuards) found_.clear();  // Most of these tokens are revoked.
  for (uint32_t number = 0; number < Side::kGuards; ++number) {
    if (theirs_.guards[number].token.load(std::memory_order_acquire) == token) {
      read_control_messages();
      return found_[token] = number;
    }
  }
  return std::nullopt;
}

Outcome ShmDirect::copy(Direction direction, uint64_t token, std::span<const Extent> extents,
                        uint64_t total) {
  const auto number = token == 0 ? std::nullopt : find_guard(token);
  if (!number || socket_.hung_up()) return Outcome::kNotPossible;
  Guard& guard = theirs_.guards[*number];
  const GuardUse use(guard);
  if (guard.token.load() != token || !all_fit(extents, guard.size.load())) {
    return Outcome::kNotPossible;
  }
  const bool is_long = total >= kLongBytes && extents.size() == 1;
  const auto mapped = mapped_.find(*number);
  if (mapped == mapped_.end() || mapped->second.token != token) {
    if (!is_long && is_peer_polling()) return Outcome::kNotPossible;
    return copy_by_syscall(direction, guard.address.load(), extents);
  }
  const Mapping& mapping = mapped->second.mapping;
  require(all_fit(extents, mapping.size()), "a region is larger than its memory");
  const bool is_copied = copy_in_parts(extents, [&](std::span<const Extent> part) {
    return FencedCopy::run(theirs_.fenced, [&] {
      for (const Extent& extent : part) {
        Buffer from = extent.local, into = host_buffer(mapping.data() + extent.offset, from.size);
        if (direction == Direction::kGet) std::swap(into, from);
        is_long ? copy_past_cache(into.host(), from.host(), from.size) : copy_bytes(into, from);
      }
      return true;
    });
  });
  return is_copied ? Outcome::kCopied : Outcome::kNotPossible;
}

Outcome ShmDirect::pull(Buffer into, uint64_t address) {
  if (!has_seen_pid_) read_control_messages();
  const Extent extent{into, 0};
  const Outcome outcome = copy_by_syscall(Direction::kGet, address, {&extent, 1});
  // A sender that gave up may have reused its buffer while it was being read.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return theirs_.closed.load() ? Outcome::kNotPossible : outcome;
}

void ShmDirect::share(uint64_t context, const Fd& file, size_t size) {
  socket_.send({.kind = ControlMessage::kGroupSegment, .value = context, .size = size}, file.get());
}

std::optional<Mapping> ShmDirect::take_shared(uint64_t context) {
  read_control_messages();
  auto found = shared_.extract(context);
  return found ? std::optional(std::move(found.mapped())) : std::nullopt;
}

Outcome ShmDirect::copy_by_syscall(Direction direction, uint64_t base,
                                   std::span<const Extent> extents) {
  if (peer_ == 0 || socket_.hung_up()) return Outcome::kNotPossible;
  std::atomic<int> refusal = 0;
  const bool is_copied = copy_in_parts(extents, [&](std::span<const Extent> part) {
    iovec local[kMaxPieces];
    iovec remote[kMaxPieces];
    ssize_t expected = 0;
    for (size_t i = 0; i < part.size(); ++i) {
      local[i] = {part[i].local.host(), part[i].local.size};
      remote[i] = {reinterpret_cast<void*>(base + part[i].offset), part[i].local.size};
      expected += part[i].local.size;
    }
    const auto call = direction == Direction::kPut ? process_vm_writev : process_vm_readv;
    return FencedCopy::run(theirs_.fenced, [&] {
      const ssize_t copied =
          part.empty() ? 0 : call(peer_, local, part.size(), remote, part.size(), 0);
      if (copied < 0 && (errno == EPERM || errno == ENOSYS)) refusal = errno;
      return copied == expected;
    });
  });
  if (refusal) downgrade(describe_errno(refusal));
  return is_copied ? Outcome::kCopied : Outcome::kNotPossible;
}

}  // namespace ranklink
