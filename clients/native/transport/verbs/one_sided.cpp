#include "transport/verbs/one_sided.h"

#include <algorithm>
#include <cstring>

namespace ranklink {
namespace {

// Below this, one queue pair is as fast as several, and keeps transfers in order by itself.
constexpr uint64_t kStripeBytes = 256 << 10;
// The most bytes in one round of stripes over all the queue pairs.
constexpr uint64_t kRoundBytes = 4 << 20;
constexpr size_t kChainLength = 64;

struct Registered final : RemoteAccess::Exposure {
  Registrar::Use use;
  Registrar::ByPath registrations;
};

// The smallest buffer that contains every extent. They are all parts of one allocation.
Buffer cover(std::span<const Extent> extents) {
  std::byte *low = extents[0].local.data, *high = low;
  for (const auto& [local, offset] : extents) {
    low = std::min(low, local.data);
    high = std::max(high, local.data + local.size);
  }
  return {low, static_cast<uint64_t>(high - low), extents[0].local.location};
}

bool has(uint32_t paths, size_t path) { return paths >> path & 1; }

}  // namespace

OneSided::OneSided(const std::vector<Rail>& rails, std::function<void()> drain_failed)
    : rails_(rails), drain_failed_(std::move(drain_failed)) {
  choose_queues();
}

// Uses the queue pairs of the rails that are left or, if there is none, of the first backup.
void OneSided::choose_queues() {
  queues_.clear();
  for (size_t index = 0; index < rails_.size(); ++index) {
    const auto& [path, weight] = rails_[index];
    if (has(lost_, index) || (weight == 0 && !queues_.empty())) continue;
    for (uint32_t queue = 0; queue < path->queue_count(); ++queue) {
      queues_.push_back({index, queue, std::max(weight, 1u)});
    }
  }
}

uint32_t OneSided::paths_in_use() const {
  uint32_t paths = 0;
  for (const Queue& queue : queues_) paths |= 1 << queue.path;
  return paths & ~lost_;
}

std::unique_ptr<RemoteAccess::Exposure> OneSided::expose(Buffer buffer, Use use) {
  // A failover seldom happens during a message, so a message is not registered with the backups.
  const uint32_t paths = buffer.size == 0 ? 0 : use == Use::kRegion ? ~0u : paths_in_use();
  auto exposure = std::make_unique<Registered>();
  exposure->use = use == Use::kRegion ? Registrar::Use::kRegion : Registrar::Use::kMessage;
  Keys keys{buffer.address()};
  for (size_t index = 0; index < rails_.size(); ++index) {
    if (!has(paths, index)) continue;
    auto& added = exposure->registrations[index];
    try {
      added = registrar_.find(*rails_[index].path, buffer, exposure->use, exposure->registrations);
    } catch (const Failure&) {
      // A lost path needs a key only if it comes back.
      if (has(lost_, index)) continue;
      throw;
    }
    keys.paths |= 1 << index;
    keys.remote[index] = added->remote_key();
  }
  exposure->keys.assign(reinterpret_cast<const char*>(&keys),
                        offsetof(Keys, remote) + rails_.size() * sizeof keys.remote[0]);
  return exposure;
}

void OneSided::revoke(std::unique_ptr<Exposure> exposure) {
  auto* registered = dynamic_cast<Registered*>(exposure.get());
  if (!registered) return;  // A device's region has no keys.
  if (registered->use == Registrar::Use::kMessage) {
    Registrar::revoke_message(std::move(registered->registrations));
  } else if (!Registrar::revoke_region(std::move(registered->registrations))) {
    for (const Rail& rail : rails_) rail.path->refuse_access();
  }
}

bool OneSided::start(Direction direction, std::string_view keys, std::span<const Extent> extents) {
  Transfer transfer{
      .direction = direction, .keys = {}, .extents = extents, .bytes = 0, .local = cover(extents)};
  std::memcpy(&transfer.keys, keys.data(), std::min(keys.size(), sizeof transfer.keys));
  for (const Extent& extent : extents) transfer.bytes += extent.local.size;
  if (transfer.bytes == 0 || (!must_restart_ && !can_copy(transfer))) return false;
  // A transfer that is about to go as frames must not be overtaken.
  if (!transfers_.empty() && transfers_.back().outcome == Outcome::kNotPossible) return false;
  transfers_.push_back(std::move(transfer));
  advance();
  return true;
}

// A write completes when the peer's NIC has it, which can be before it is in memory. Only later
// work on the same queue pair is sure to see it, and the rails that are in use can change after a
// loss.
bool OneSided::must_flush() const { return queues_.size() > 1 || lost_ != 0 || peer_.is_relaxed; }

// Whether the transfer can go over the paths that are in use.
bool OneSided::can_copy(Transfer& transfer) const {
  const uint32_t paths = paths_in_use();
  if (paths == 0 || (paths & ~transfer.keys.paths)) return false;
  const bool reads = transfer.direction == Direction::kGet || must_flush();
  const auto can_read = [&](const Queue& queue) { return path_of(queue).can_read(); };
  return (!reads || std::ranges::all_of(queues_, can_read)) && register_locally(transfer);
}

bool OneSided::register_locally(Transfer& transfer) const {
  const bool is_put = transfer.direction == Direction::kPut;
  const bool is_small = transfer.extents.size() == 1 && transfer.bytes <= Path::kBounceBytes;
  transfer.bounce = nullptr;
  for (const Queue& queue : queues_) {
    auto& registered = transfer.registered[queue.path];
    Path& path = path_of(queue);
    if (is_put && transfer.bytes <= path.largest_inline()) break;
    if (!registered) registered = Registrar::long_lived(path, transfer.local);
    if (!registered && is_small) transfer.bounce = path.bounce();
    try {
      if (!registered && !transfer.bounce) {
        const auto use = is_put ? Registrar::Use::kSource : Registrar::Use::kTarget;
        registered = registrar_.find(path, transfer.local, use, transfer.registered);
      }
    } catch (const Failure&) {
      return false;
    }
    if (transfer.bytes < kStripeBytes) break;
  }
  return true;
}

std::optional<Outcome> OneSided::collect() {
  if (!has_outcome()) return std::nullopt;
  const Outcome outcome = *transfers_.front().outcome;
  transfers_.pop_front();
  first_unposted_ -= first_unposted_ > 0;
  return outcome;
}

bool OneSided::is_idle() const {
  return std::ranges::all_of(queues_, [](const Queue& queue) { return queue.chains.empty(); });
}

void OneSided::pause(uint32_t lost) {
  lost_ = lost;
  is_paused_ = must_restart_ = true;
  for (Queue& queue : queues_) {
    if (has(lost, queue.path)) queue.chains.clear();
  }
}

void OneSided::advance() {
  if (must_restart_) {
    if (is_paused_ || !is_idle()) return;
    must_restart_ = false;
    choose_queues();
    first_unposted_ = 0;
    // Once one transfer must go as frames, so must the rest, or they would overtake it.
    bool is_possible = true;
    for (Transfer& transfer : transfers_) {
      if (transfer.outcome) continue;
      transfer.cursor = {};
      transfer.chains = 0;
      transfer.is_started = false;
      is_possible = is_possible && can_copy(transfer);
      if (!is_possible) transfer.outcome = Outcome::kNotPossible;
    }
  }
  for (; first_unposted_ < transfers_.size(); ++first_unposted_) {
    Transfer& transfer = transfers_[first_unposted_];
    const Transfer* before = first_unposted_ > 0 ? &transfers_[first_unposted_ - 1] : nullptr;
    if (transfer.outcome) continue;
    if ((!transfer.is_started && !begin(transfer, before)) || !post(transfer)) return;
  }
}

// A queue pair keeps writes in order and reads in order, but lets a write overtake a read.
bool OneSided::begin(Transfer& transfer, const Transfer* before) {
  transfer.is_exclusive = transfer.bounce ||
                          (transfer.bytes >= kStripeBytes && queues_.size() > 1) ||
                          (transfer.direction == Direction::kPut && peer_.is_relaxed);
  if (before && !before->outcome &&
      (transfer.is_exclusive || before->is_exclusive || before->direction != transfer.direction)) {
    return false;
  }
  transfer.is_started = true;
  transfer.queue = queues_.size() - 1;
  next_queue(transfer);
  return true;
}

void OneSided::next_queue(Transfer& transfer) const {
  if (transfer.bytes < kStripeBytes || queues_.size() == 1) {
    transfer.queue = 0;
    transfer.left = transfer.bytes;
    return;
  }
  uint64_t total = 0;
  for (const Queue& queue : queues_) total += queue.weight;
  const uint64_t rounds = (transfer.bytes + kRoundBytes - 1) / kRoundBytes;
  transfer.queue = (transfer.queue + 1) % queues_.size();
  transfer.left = transfer.bytes / rounds * queues_[transfer.queue].weight / total + 1;
}

// Returns whether all of the transfer has been posted.
bool OneSided::post(Transfer& transfer) {
  work_.resize(kChainLength);
  pieces_.resize(kChainLength);
  while (!transfer.cursor.at_end(transfer.extents)) {
    if (transfer.left == 0) next_queue(transfer);
    Queue& queue = queues_[transfer.queue];
    Path& path = path_of(queue);
    // Two chains fit a send queue, so that the NIC has work while the next is built.
    const size_t depth = path.transfer_depth();
    const size_t room = std::min({kChainLength, depth / 2, depth - queue.posted});
    if (room < 2) return false;
    size_t length = 0;
    while (length + 1 < room && transfer.left > 0 && !transfer.cursor.at_end(transfer.extents)) {
      const uint64_t limit =
          std::min<uint64_t>({transfer.left, path.largest_message(), peer_.largest_message});
      const Extent piece = transfer.cursor.next(transfer.extents, limit);
      transfer.left -= piece.local.size;
      describe(transfer, queue, piece, length++);
    }
    length = end_chain(transfer, queue, length);
    path.post_chain(queue.number, {work_.data(), length});
    queue.chains.push_back({&transfer, length});
    queue.posted += length;
    ++transfer.chains;
  }
  return true;
}

void OneSided::describe(const Transfer& transfer, const Queue& queue, const Extent& piece,
                        size_t index) {
  const Path& path = path_of(queue);
  const bool is_put = transfer.direction == Direction::kPut;
  const bool is_inline = is_put && piece.local.size <= path.largest_inline();
  Buffer local = piece.local;
  uint32_t key = 0;
  if (!is_inline && transfer.bounce) {
    local = transfer.bounce->buffer.slice(local.data - transfer.local.data, local.size);
    key = transfer.bounce->key;
    if (is_put) copy_bytes(local, piece.local);
  } else if (!is_inline) {
    key = transfer.registered[queue.path]->local_key();
  }
  pieces_[index] = {local.address(), static_cast<uint32_t>(local.size), key};
  work_[index] = {
      .sg_list = &pieces_[index],
      .num_sge = piece.local.size > 0,  // To a NIC, a length of 0 means 2 GiB.
      .opcode = is_put ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
      .send_flags = is_inline ? unsigned{IBV_SEND_INLINE} : 0,
      .wr = {.rdma = {transfer.keys.address + piece.offset, transfer.keys.remote[queue.path]}}};
}

// Adds the work request whose completion proves the chain's. Returns the new length.
size_t OneSided::end_chain(const Transfer& transfer, const Queue& queue, size_t length) {
  if (transfer.direction == Direction::kGet) {
    // Soft-RoCE can report a failed read as a success, but it then fails the work behind it.
    work_[length] = {.opcode = IBV_WR_RDMA_WRITE};
    return length + 1;
  }
  size_t last = length;
  while (last > 0 && work_[last - 1].num_sge == 0) --last;
  if (last == 0 || !must_flush()) return length;
  // A read waits for the writes before it. A NIC may answer an empty one without going to memory.
  pieces_[length] = path_of(queue).scratch();
  work_[length] = {.sg_list = &pieces_[length],
                   .num_sge = 1,
                   .opcode = IBV_WR_RDMA_READ,
                   .wr = work_[last - 1].wr};
  return length + 1;
}

void OneSided::on_chain_done(size_t path, uint32_t number) {
  const auto queue = std::ranges::find_if(
      queues_, [&](const Queue& each) { return each.path == path && each.number == number; });
  const auto [transfer, length] = queue->chains.front();
  queue->chains.pop_front();
  queue->posted -= length;
  if (--transfer->chains > 0 || !transfer->cursor.at_end(transfer->extents)) return;
  const auto bounce = std::move(transfer->bounce);
  if (bounce && transfer->direction == Direction::kGet) {
    copy_bytes(transfer->local, bounce->buffer.slice(0, transfer->bytes));
  }
  transfer->outcome = Outcome::kCopied;
}

// Work that has been posted can be stopped only with its path.
void OneSided::abort() {
  for (Transfer& transfer : transfers_) transfer.outcome = Outcome::kNotPossible;
  for (const Queue& queue : queues_) {
    if (!queue.chains.empty()) path_of(queue).fail("a transfer was given up");
  }
  drain_failed_();
  for (Queue& queue : queues_) queue.chains.clear();
  transfers_.clear();
  first_unposted_ = 0;
}

}  // namespace ranklink
