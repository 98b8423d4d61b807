#include "transport/ascend/client.h"

#include <sstream>

namespace ranklink::ascend {
namespace {

// A batch delays a Detach, and has one deadline. At 25 Gbit/s this takes 21 ms.
constexpr uint64_t kMaxBatchBytes = 64 << 20;
// HIXL has nothing to wait on, so it is polled, less often as a batch goes on.
constexpr Duration kShortestPause = 10us, kLongestPause = 1ms;
constexpr int kPauseDivisor = 8;
// A batch that holds up a Detach or the allocator for this long is stopped, and repeated later.
constexpr Duration kDrainPatience = 500ms;

}  // namespace

bool Client::start(Direction direction, std::string_view packed, std::span<const Extent> extents) {
  Keys keys;
  if (packed.size() != sizeof keys || paths_->are_lost()) return false;
  std::memcpy(&keys, packed.data(), sizeof keys);
  const auto first = std::ranges::find_if(extents, [](const Extent& e) { return e.local.size; });
  if (first == extents.end()) return false;
  const bool is_host = first->local.location == Location::kHost;
  if (is_host && !(keys.is_device_data && paths_->has_device())) return false;
  const BlockPtr block = is_host ? nullptr : paths_->block_of(first->local);
  if (!is_host && !block) return false;
  for (const auto& [local, offset] : extents) {
    // The answer to frames will say what is wrong with the range.
    if (!fits(offset, local.size, keys.size)) return false;
    if (block && local.size > 0 && !block->contains(local)) return false;
  }
  const Transfer transfer{direction, keys, extents, block};
  std::lock_guard lock(mutex_);
  // Nothing may overtake the transfers that are about to go as frames.
  if (!ended_.empty() && ended_.back() == Outcome::kNotPossible) return false;
  if (refused_regions_.contains(keys.exposure) ||
      refused_blocks_.contains(transfer.local_block()) || !ensure_thread()) {
    return false;
  }
  if (pending_.empty()) wakeup_.signal();
  pending_.push_back(transfer);
  return true;
}

std::optional<Outcome> Client::collect() {
  std::lock_guard lock(mutex_);
  if (ended_.empty()) return {};
  const Outcome outcome = ended_.front();
  ended_.pop_front();
  return outcome;
}

void Client::stop() {
  std::unique_lock lock(mutex_);
  request_stop();
  changed_.wait(lock, [&] { return !is_copying_; });
  pending_.clear();
  ended_.clear();
}

void Client::serve() {
  while (true) {
    if (read_control()) control_.close();
    if (must_detach_ ||
        (connection_ && (connection_->holds_freed_block() || path_ < paths_->current()))) {
      disconnect();
    }
    std::unique_lock lock(mutex_);
    if (is_stopping_ || !control_.is_open()) return;
    if (pending_.empty()) {
      lock.unlock();
      control_.wait(wakeup_);
      continue;
    }
    try {
      step(lock);
    } catch (const Failure& failure) {
      // A server that has sent Detach may have gone, with no fault of the NIC.
      read_control();
      if (!must_detach_) {
        ++path_;
        failure_ = failure.text;
      }
      disconnect();
    }
  }
}

void Client::clean_up() {
  disconnect();
  blocks_.clear();
  std::lock_guard lock(mutex_);
  end_all();
}

// Works on the oldest transfer. It throws only without the lock.
void Client::step(std::unique_lock<std::mutex>& lock) {
  const Transfer& oldest = pending_.front();
  const auto refuse = [&, keys = oldest.keys] {
    if (!keys.is_message) refused_regions_.insert(keys.exposure);
    end_all();
  };
  if (reaches(oldest)) {
    const Batch batch = next_batch();
    is_copying_ = true;
    lock.unlock();
    const auto outcome = carry(batch);
    if (!outcome) return disconnect();
    lock.lock();
    is_copying_ = false;
    changed_.notify_all();
    if (outcome == Outcome::kNotPossible) return refuse();
    pending_.erase(pending_.begin(), pending_.begin() + batch.finished);
    ended_.insert(ended_.end(), batch.finished, Outcome::kCopied);
    if (!pending_.empty()) pending_.front().done = batch.rest;
    if (batch.finished > 0) outcomes_.signal();
    return;
  }
  if (connection_) {
    const uint64_t block = oldest.local_block();
    if (blocks_.contains(block) && !connection_->has_local(block)) {
      refused_blocks_.insert(block);
      return end_all();
    }
    if (oldest.keys.exposure <= last_exposure_ && !connection_->has_remote(oldest.keys.block)) {
      return refuse();
    }
  }
  Blocks added;
  for (const Transfer& transfer : pending_) {
    if (transfer.block) added.emplace(transfer.block->number, transfer.block);
  }
  lock.unlock();
  connect(added);
}

bool Client::reaches(const Transfer& transfer) const {
  return connection_ && connection_->has_local(transfer.local_block()) &&
         connection_->has_remote(transfer.keys.block);
}

// Later transfers must not overtake one that goes as frames, so they all do. This needs the lock.
void Client::end_all() {
  ended_.insert(ended_.end(), pending_.size(), Outcome::kNotPossible);
  pending_.clear();
  outcomes_.signal();
}

// A failure counts against the path only once the peer has answered, and so is known to be alive.
void Client::connect(const Blocks& added) {
  disconnect();
  if (path_ <= paths_->current()) {
    path_ = paths_->current();
    failure_ = paths_->reason_for_move();
  }
  const auto answer = ask({{.kind = Kind::kAttach, .path = path_}, failure_}, Kind::kAttached);
  if (!answer) return;
  paths_->move_to(path_, failure_);
  path_ = std::clamp(answer->header.path, path_, paths_->count());
  paths_->move_to(path_, answer->payload);
  if (path_ == paths_->count()) {
    std::lock_guard lock(mutex_);
    return end_all();
  }
  is_attached_ = true;
  last_exposure_ = answer->header.value;
  const EndpointDesc local = paths_->enter(path_);
  if (!staging_) staging_ = make_staging_block();
  std::erase_if(blocks_, [](const auto& entry) { return entry.second->is_freed.load(); });
  blocks_.insert(added.begin(), added.end());
  blocks_.emplace(kStagingBlock, staging_);
  connection_.emplace(*paths_, path_, answer->header.physical_id, local, blocks_, wakeup_);
}

void Client::disconnect() {
  connection_.reset();
  must_detach_ = false;
  if (std::exchange(is_attached_, false)) control_.send({{Kind::kDetached}});
  std::lock_guard lock(mutex_);
  is_copying_ = false;
  changed_.notify_all();
}

// HIXL gives a connection one queue pair, so the writes of one batch land in order.
Client::Batch Client::next_batch() const {
  Batch batch{pending_.front().direction};
  uint64_t bytes = 0, staged = 0, peer_staged = 0;
  for (const Transfer& transfer : pending_) {
    const auto& [direction, keys, extents, block, done] = transfer;
    const bool is_host_at_peer = keys.block == kStagingBlock;
    batch.rest = done;
    if (direction != batch.direction || !reaches(transfer)) return batch;
    while (!batch.rest.at_end(extents)) {
      uint64_t room = kMaxBatchBytes - bytes;
      if (!block) room = std::min(room, kStagingBytes - staged);
      if (is_host_at_peer) room = std::min(room, kStagingBytes - peer_staged);
      if (room == 0 || batch.operations.size() == kMaxBatch) return batch;
      const auto [local, offset] = batch.rest.next(extents, room);
      if (local.size == 0) continue;
      OpDesc operation{keys.address + offset, local.data, local.size};
      if (!block) {
        operation.local = staging_->buffer.data + std::exchange(staged, staged + local.size);
        batch.staged.push_back(local);
      }
      if (is_host_at_peer) {
        operation.remote = connection_->remote_staging() + peer_staged;
        peer_staged += local.size;
        batch.peer_staged.push_back({keys.exposure, offset, local.size});
      }
      bytes += local.size;
      batch.operations.push_back(operation);
    }
    if (keys.is_message && !is_host_at_peer) batch.messages.push_back({keys.exposure});
    ++batch.finished;
    batch.rest = {};
  }
  return batch;
}

// Empty if the batch was given up, and is to be tried on a new connection.
std::optional<Outcome> Client::carry(const Batch& batch) {
  const bool is_put = batch.direction == Direction::kPut;
  const auto copy_staged = [&] {
    Buffer rest = staging_->buffer;
    for (const Buffer& own : batch.staged) {
      is_put ? copy_bytes(rest, own) : copy_bytes(own, rest.slice(0, own.size));
      rest = rest.after(own.size);
    }
  };
  if (is_put) {
    copy_staged();
    if (!await_nic(batch)) return {};
    return ask_to_copy(Kind::kStore, batch.peer_staged);
  }
  const auto fetched = ask_to_copy(Kind::kFetch, batch.peer_staged);
  if (fetched != Outcome::kCopied) return fetched;
  if (!await_nic(batch)) return {};
  copy_staged();
  // A sender that gives up takes its buffer back, though the block stays registered. What was read
  // counts only if the message is still on offer afterwards.
  return ask_to_copy(Kind::kFetch, batch.messages);
}

bool Client::await_nic(const Batch& batch) {
  if (batch.operations.empty()) return true;
  if (!connection_) return false;
  const Time started = Clock::now();
  const Seconds limit(paths_->settings.timeout);
  for (Duration taken = {}; !connection_->advance(batch.direction, batch.operations);) {
    if (taken > limit) {
      std::ostringstream text;
      text << Cann::get().query.name << " has said for " << limit.count()
           << " s that a transfer is waiting";
      throw Failure{Code::kUnavailable, text.str()};
    }
    control_.wait(wakeup_, std::clamp(taken / kPauseDivisor, kShortestPause, kLongestPause));
    taken = Clock::now() - started;
    if (read_control()) control_.close();
    const bool is_in_the_way = must_detach_ || connection_->holds_freed_block();
    if (is_stopping_ || !control_.is_open() || path_ < paths_->current() ||
        (is_in_the_way && taken > kDrainPatience)) {
      return false;
    }
  }
  return true;
}

std::optional<Outcome> Client::ask_to_copy(Kind kind, const std::vector<Piece>& pieces) {
  if (pieces.empty()) return Outcome::kCopied;
  std::string list(reinterpret_cast<const char*>(pieces.data()), pieces.size() * sizeof(Piece));
  const auto answer = ask({{kind}, std::move(list)}, Kind::kCopied);
  if (!answer) return {};
  return answer->header.value ? Outcome::kCopied : Outcome::kNotPossible;
}

// It waits as long as frames would. The transfer's own time-out ends that, by stop().
std::optional<ControlMessage> Client::ask(ControlMessage request, Kind answer) {
  control_.send(std::move(request));
  while (!is_stopping_ && control_.is_open()) {
    if (const auto message = read_control()) {
      if (message->header.kind == answer) return message;
      control_.close();
    }
    // A frozen peer must not hold up the allocator.
    if (connection_ && connection_->holds_freed_block()) connection_.reset();
    control_.wait(wakeup_);
  }
  return {};
}

// Returns the next message that is not a Detach.
std::optional<ControlMessage> Client::read_control() {
  while (auto message = control_.receive()) {
    if (message->header.kind != Kind::kDetach) return message;
    // One that has crossed a Detached is void.
    must_detach_ = is_attached_;
  }
  return {};
}

}  // namespace ranklink::ascend
