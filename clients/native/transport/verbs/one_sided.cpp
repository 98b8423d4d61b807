#include "transport/verbs/one_sided.h"

#include <algorithm>
#include <cstring>

namespace ranklink {
namespace {

// Below this, one queue pair is as fast as several, and keeps transfers in order by itself.
constexpr uint64_t kSpreadBytes = 256 << 10;
// The most that one round of a spread transfer deals out.
constexpr uint64_t kRoundBytes = 4 << 20;
// Several chains fit a send queue, so that the NIC has work while the next is built.
constexpr size_t kChainLength = Path::kBulkDepth / 4;

struct Registered final : RemoteAccess::Exposure {
  std::vector<std::unique_ptr<Registration>> registrations;
};

std::span<std::byte> cover(std::span<const Extent> extents) {
  std::byte *low = extents[0].local, *high = low;
  for (const Extent& extent : extents) {
    low = std::min(low, extent.local);
    high = std::max(high, extent.local + extent.length);
  }
  return {low, high};
}

bool has(uint32_t paths, size_t path) { return paths >> path & 1; }

}  // namespace

Bulk::Bulk(const std::vector<Rail>& rails, std::function<void()> drain_failed)
    : rails_(rails), drain_failed_(std::move(drain_failed)) {
  lay_lanes();
}

// The rails that are left or, if none is, the first backup.
void Bulk::lay_lanes() {
  lanes_.clear();
  for (size_t index = 0; index < rails_.size(); ++index) {
    const auto& [path, weight] = rails_[index];
    if (has(lost_, index) || (weight == 0 && !lanes_.empty())) continue;
    for (uint32_t queue = 0; queue < path->queue_count(); ++queue) {
      lanes_.push_back({index, queue, std::max(weight, 1u)});
    }
  }
}

uint32_t Bulk::paths_in_use() const {
  uint32_t paths = 0;
  for (const Lane& lane : lanes_) paths |= 1 << lane.path;
  return paths & ~lost_;
}

std::unique_ptr<RemoteAccess::Exposure> Bulk::expose(const std::byte* data, uint64_t size,
                                                     Use use) {
  // A message outlives a failover too seldom to be worth registering with the backups.
  const uint32_t paths = size == 0 ? 0 : use == Use::kRegion ? ~lost_ : paths_in_use();
  int access = IBV_ACCESS_REMOTE_READ;
  if (use == Use::kRegion) access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  auto exposure = std::make_unique<Registered>();
  Keys keys{reinterpret_cast<uint64_t>(data)};
  for (size_t index = 0; index < rails_.size(); ++index) {
    if (!has(paths, index)) continue;
    auto added = std::make_unique<Registration>(rails_[index].path->device(), data, size, access);
    keys.paths |= 1 << index;
    keys.remote[index] = added->remote_key();
    exposure->registrations.push_back(std::move(added));
  }
  exposure->keys.assign(reinterpret_cast<const char*>(&keys),
                        offsetof(Keys, remote) + rails_.size() * sizeof keys.remote[0]);
  return exposure;
}

bool Bulk::start(Direction direction, std::string_view keys, std::span<const Extent> extents) {
  Job job{
      .direction = direction, .keys = {}, .extents = extents, .bytes = 0, .local = cover(extents)};
  std::memcpy(&job.keys, keys.data(), std::min(keys.size(), sizeof job.keys));
  for (const Extent& extent : extents) job.bytes += extent.length;
  if (job.bytes == 0 || (!must_restart_ && (lanes_.empty() || !register_locally(job))))
    return false;
  // One that is about to go as frames must not be overtaken.
  if (!jobs_.empty() && jobs_.back().outcome == Outcome::kNotPossible) return false;
  jobs_.push_back(std::move(job));
  advance();
  return true;
}

// False if the job cannot go over the paths that are in use.
bool Bulk::register_locally(Job& job) const {
  const uint32_t paths = paths_in_use();
  if (paths == 0 || (paths & ~job.keys.paths)) return false;
  const bool is_small = job.extents.size() == 1 && job.bytes <= Path::kBounceBytes;
  const int access = job.direction == Direction::kGet ? IBV_ACCESS_LOCAL_WRITE : 0;
  for (const Lane& lane : lanes_) {
    auto& registered = job.registered[lane.path];
    const auto& device = path_of(lane).device();
    if (!registered) registered = Registration::lasting(device, job.local.data(), job.local.size());
    job.is_bounced = !registered && is_small;
    try {
      if (!registered && !is_small) {
        registered =
            std::make_shared<Registration>(device, job.local.data(), job.local.size(), access);
      }
    } catch (const Failure&) {
      return false;
    }
    if (job.bytes < kSpreadBytes) break;
  }
  return true;
}

std::optional<Outcome> Bulk::collect() {
  if (!has_outcome()) return std::nullopt;
  const Outcome outcome = *jobs_.front().outcome;
  jobs_.pop_front();
  first_unposted_ -= first_unposted_ > 0;
  return outcome;
}

bool Bulk::is_idle() const {
  return std::ranges::all_of(
      lanes_, [&](const Lane& lane) { return lane.chains.empty() || has(lost_, lane.path); });
}

void Bulk::pause(uint32_t lost) {
  lost_ = lost;
  is_paused_ = must_restart_ = true;
}

void Bulk::advance() {
  if (must_restart_) {
    if (is_paused_ || !is_idle()) return;
    must_restart_ = false;
    lay_lanes();
    first_unposted_ = 0;
    // Once one must go as frames, so must the rest, or they would overtake it.
    bool is_possible = true;
    for (Job& job : jobs_) {
      if (job.outcome) continue;
      job.cursor = {};
      job.chains = 0;
      job.is_started = false;
      is_possible = is_possible && register_locally(job);
      if (!is_possible) job.outcome = Outcome::kNotPossible;
    }
  }
  for (; first_unposted_ < jobs_.size(); ++first_unposted_) {
    Job& job = jobs_[first_unposted_];
    const Job* before = first_unposted_ > 0 ? &jobs_[first_unposted_ - 1] : nullptr;
    if (job.outcome) continue;
    if ((!job.is_started && !begin(job, before)) || !post(job)) return;
  }
}

// A queue pair keeps writes in order, and reads, but lets a write overtake a read.
bool Bulk::begin(Job& job, const Job* before) {
  const bool is_inline =
      job.direction == Direction::kPut && job.bytes <= path_of(lanes_[0]).largest_inline();
  job.is_alone = (job.is_bounced && !is_inline) || (job.bytes >= kSpreadBytes && lanes_.size() > 1);
  if (before && !before->outcome &&
      (job.is_alone || before->is_alone || before->direction != job.direction)) {
    return false;
  }
  job.is_started = true;
  job.turn = lanes_.size() - 1;
  take_turn(job);
  return true;
}

void Bulk::take_turn(Job& job) const {
  if (job.bytes < kSpreadBytes || lanes_.size() == 1) {
    job.turn = 0;
    job.left = job.bytes;
    return;
  }
  uint64_t total = 0;
  for (const Lane& lane : lanes_) total += lane.weight;
  const uint64_t rounds = (job.bytes + kRoundBytes - 1) / kRoundBytes;
  job.turn = (job.turn + 1) % lanes_.size();
  job.left = job.bytes / rounds * lanes_[job.turn].weight / total + 1;
}

// Returns whether all of the job has been posted.
bool Bulk::post(Job& job) {
  work_.resize(kChainLength);
  pieces_.resize(kChainLength);
  while (!job.cursor.at_end(job.extents)) {
    if (job.left == 0) take_turn(job);
    Lane& lane = lanes_[job.turn];
    Path& path = path_of(lane);
    const size_t room = std::min(kChainLength, Path::kBulkDepth - lane.posted);
    if (room == 0) return false;
    size_t length = 0;
    while (length < room && job.left > 0 && !job.cursor.at_end(job.extents)) {
      const uint64_t limit = std::min<uint64_t>(job.left, path.largest_message());
      const Extent piece = job.cursor.next(job.extents, limit);
      job.left -= piece.length;
      describe(job, lane, piece, length++);
    }
    path.post_chain(lane.queue, {work_.data(), length});
    lane.chains.push_back({&job, length});
    lane.posted += length;
    ++job.chains;
  }
  return true;
}

void Bulk::describe(const Job& job, const Lane& lane, const Extent& piece, size_t index) {
  const Path& path = path_of(lane);
  const bool is_put = job.direction == Direction::kPut;
  const bool is_inline = is_put && piece.length <= path.largest_inline();
  const bool bounces = job.is_bounced && !is_inline;
  if (bounces && is_put) std::memcpy(path.bounce(), piece.local, piece.length);
  pieces_[index] = {reinterpret_cast<uint64_t>(bounces ? path.bounce() : piece.local),
                    static_cast<uint32_t>(piece.length),
                    job.is_bounced ? path.local_key() : job.registered[lane.path]->local_key()};
  work_[index] = {.sg_list = &pieces_[index],
                  .num_sge = piece.length > 0,  // To a NIC, a length of 0 means 2 GiB.
                  .opcode = is_put ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
                  .send_flags = is_inline ? unsigned{IBV_SEND_INLINE} : 0,
                  .wr = {.rdma = {job.keys.address + piece.offset, job.keys.remote[lane.path]}}};
}

void Bulk::on_chain_done(size_t path, uint32_t queue) {
  const auto lane = std::ranges::find_if(
      lanes_, [&](const Lane& each) { return each.path == path && each.queue == queue; });
  const auto [job, length] = lane->chains.front();
  lane->chains.pop_front();
  lane->posted -= length;
  if (--job->chains > 0 || !job->cursor.at_end(job->extents)) return;
  if (job->is_bounced && job->direction == Direction::kGet) {
    std::memcpy(job->local.data(), path_of(*lane).bounce(), job->bytes);
  }
  job->outcome = Outcome::kCopied;
}

// Work that has been posted can be stopped only with its path.
void Bulk::abort() {
  for (Job& job : jobs_) job.outcome = Outcome::kNotPossible;
  for (const Lane& lane : lanes_) {
    if (!lane.chains.empty()) path_of(lane).fail("a transfer was given up");
  }
  drain_failed_();
  for (Lane& lane : lanes_) lane.chains.clear();
  jobs_.clear();
  first_unposted_ = 0;
}

}  // namespace ranklink
