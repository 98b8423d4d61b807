#include "collective/group_segment.h"

#include <sched.h>
#include <sys/mman.h>

namespace ranklink {
namespace {

constexpr size_t kDirectoryBytes = 4096;
// A group that runs only one collective gets no segment. A member tries to join at each of the next
// few, and then seldom, since channels may be connected late, or never.
constexpr uint64_t kFirstTry = 2, kLastEagerTry = 8, kTryEvery = 64;
// The variant of a member that will run this collective by messages.
constexpr uint64_t kByMessages = UINT64_MAX >> 1;

}  // namespace

// The first bytes of data share its cache line.
struct GroupSegment::Header {
  std::atomic<uint64_t> round;
  Signature signature;
  uint64_t variant : 63;
  bool has_new_frames : 1;  // On its default channels, since its last collective here.
};

struct GroupSegment::Directory {
  std::atomic<uint64_t> joined_at[kMaxMembers];
  std::atomic<bool> is_asleep[kMaxMembers];
  std::atomic<int32_t> core[kMaxMembers];  // On which each has last arrived.
};

GroupSegment::Directory& GroupSegment::directory() const {
  static_assert(sizeof(Directory) <= kDirectoryBytes && sizeof(Header) == kHeaderBytes);
  return *reinterpret_cast<Directory*>(mapping_->data());
}

// A slot is filled again two rounds later, by when every member has finished reading it.
std::byte* GroupSegment::slots(uint64_t round) const {
  return mapping_->data() + kDirectoryBytes + round % 2 * ranks_.size() * kSlotBytes;
}

GroupSegment::Header& GroupSegment::header(size_t member) const {
  return *reinterpret_cast<Header*>(slots(round_) + member * kSlotBytes);
}

bool GroupSegment::begin(uint64_t number) {
  pass_ = repeat_ = step_ = 0;
  has_met_ = false;
  if (is_in_use_) [[likely]]
    return true;
  if (!mapping_) {
    const bool is_due = (number >= kFirstTry && number <= kLastEagerTry) || number % kTryEvery == 0;
    if (is_due && ranks_.size() > 1 && ranks_.size() <= kMaxMembers) try_to_join(number);
    return false;
  }
  return is_in_use_ = std::ranges::all_of(std::span(directory().joined_at, ranks_.size()),
                                          [&](uint64_t at) { return at > 0 && at < number; });
}

void GroupSegment::try_to_join(uint64_t number) try {
  std::vector<std::shared_ptr<Channel>> channels(ranks_.size());
  for (size_t member = 0; member < ranks_.size(); ++member) {
    if (member == member_) continue;
    channels[member] = worker_.find_default_channel(ranks_[member]);
    if (!channels[member] || !channels[member]->with_direct([](DirectAccess&) {})) return;
  }
  const size_t size = kDirectoryBytes + 2 * ranks_.size() * kSlotBytes;
  if (member_ == 0) {
    if (size > largest_file()) return;
    const Fd file = create_memfd("group-of-ranklink", size);
    mapping_.emplace(file, size);
    for (const auto& channel : std::span(channels).subspan(1)) {
      channel->with_direct([&](DirectAccess& direct) { direct.share(context_, file, size); });
    }
  } else {
    channels[0]->with_direct([&](DirectAccess& direct) {
      auto shared = direct.take_shared(context_);
      if (shared && shared->size() == size) mapping_.emplace(std::move(*shared));
    });
    if (!mapping_) return;
  }
  madvise(mapping_->data(), size, MADV_DONTFORK);
  channels_ = std::move(channels);
  directory().joined_at[member_].store(number);
} catch (const Failure&) {
  // Memory or descriptors are short. Messages work without either.
}

// If a channel has failed, the collective must fail as its messages would.
bool GroupSegment::can_run(const Task& task) {
  if (!task.program->in_segment || task.has_device || !has_written_all()) return false;
  const uint64_t seals = worker_.group_matcher().seal_count();
  if (seals == seals_seen_) [[likely]]
    return true;
  if (find_sealed()) return false;
  seals_seen_ = seals;
  return true;
}

std::optional<GroupSegment::Sealed> GroupSegment::find_sealed() const {
  for (const int rank : ranks_) {
    const auto seal = worker_.group_matcher().seal_of(rank, collectives_of(context_));
    if (seal) return Sealed{rank, *seal};
  }
  return std::nullopt;
}

// A collective's messages would follow this member's earlier frames, such as credit and seals. So
// the others read those frames before they leave the collective.
bool GroupSegment::has_written_all() {
  uint64_t frames = 0;
  for (const auto& channel : channels_) frames += channel ? channel->frames_pushed() : 0;
  has_new_frames_ = frames != frames_seen_;
  if (!has_new_frames_) [[likely]]
    return true;
  for (const auto& channel : channels_) {
    if (channel && !channel->has_written_all()) return false;
  }
  frames_seen_ = frames;
  return true;
}

GroupSegment::Result GroupSegment::run(const Task& task, const Signature& signature, bool& moved) {
  if (step_ == 0 && !has_met_ && !can_run(task)) {
    arrive(signature, kByMessages);
    wake_sleepers();
    return Result::kNeedsMessages;
  }
  const auto& [passes, variant] = *task.program->in_segment;
  for (; pass_ < passes.size(); ++pass_, repeat_ = 0) {
    const Pass& pass = passes[pass_];
    for (; repeat_ < pass.repeats; ++repeat_, step_ = 0) {
      for (; step_ < pass.steps.size(); ++step_, moved = true) {
        const Step& step = pass.steps[step_];
        if (step.kind == Step::Kind::kArrive) {
          arrive(signature, variant);
        } else if (step.kind != Step::Kind::kAwait) {
          compute(task, pass, step);
        } else if (const Result met = check_arrivals(signature, variant); met != Result::kDone) {
          return met;
        }
      }
    }
  }
  return Result::kDone;
}

void GroupSegment::arrive(const Signature& signature, uint64_t variant) {
  ++round_;
  arrivals_ = 0;
  Header& own = header(member_);
  own.signature = signature;
  own.variant = variant;
  own.has_new_frames = has_new_frames_;
  own.round.store(round_);
  auto& shown = directory().core[member_];
  if (const int core = sched_getcpu(); core != shown.load(std::memory_order_relaxed)) shown = core;
}

bool GroupSegment::has_arrived(size_t member) const {
  return member == member_ || header(member).round.load() == round_;
}

bool GroupSegment::awaits_own_core() const {
  const auto& cores = directory().core;
  for (size_t member = arrivals_; member < ranks_.size(); ++member) {
    if (cores[member] == cores[member_] && !has_arrived(member)) return true;
  }
  return false;
}

GroupSegment::Result GroupSegment::check_arrivals(const Signature& signature, uint64_t variant) {
  Result result = Result::kDone;
  for (; arrivals_ < ranks_.size() && result == Result::kDone; ++arrivals_) {
    if (arrivals_ == member_) continue;
    is_waiting_ = !has_arrived(arrivals_);
    awaits_other_cores_.store(is_waiting_ && !awaits_own_core(), std::memory_order_relaxed);
    if (is_waiting_) return Result::kWaiting;
    const Header& theirs = header(arrivals_);
    if (has_met_) {
      worker_.record_transfer(ranks_[arrivals_]);
    } else if (theirs.signature != signature) {
      disagreement_ = {ranks_[arrivals_], theirs.signature};
      result = Result::kMismatch;
    } else if (theirs.variant != variant) {
      result = Result::kNeedsMessages;
    } else if (theirs.has_new_frames) {
      channels_[arrivals_]->catch_up();
    }
  }
  has_met_ = true;
  wake_sleepers();
  return result;
}

// The last member to arrive comes here at once. Either it sees that another sleeps, or that one
// sees its arrival in arm().
void GroupSegment::wake_sleepers() {
  for (size_t member = 0; member < ranks_.size(); ++member) {
    auto& is_asleep = directory().is_asleep[member];
    if (member != member_ && is_asleep.load() && is_asleep.exchange(false)) {
      channels_[member]->with_direct([](DirectAccess& direct) { direct.wake(); });
    }
  }
}

bool GroupSegment::arm() {
  is_armed_ = true;
  directory().is_asleep[member_].store(true);
  return !has_arrived(arrivals_);
}

void GroupSegment::disarm() {
  if (std::exchange(is_armed_, false)) directory().is_asleep[member_].store(false);
}

void GroupSegment::compute(const Task& task, const Pass& pass, const Step& step) const {
  const auto at = [&](AreaOffset where) {
    if (where.area == Area::kSlots) return slots(round_) + where.offset;
    if (where.area == Area::kNextSlots) return slots(round_ + 1) + where.offset;
    return task.operand(where.area).slice(repeat_ * pass.stride + where.offset, step.bytes).host();
  };
  if (step.kind == Step::Kind::kCombine) {
    task.kernel(at(step.target), at(step.left), at(step.right), step.bytes);
  } else if (step.kind == Step::Kind::kDivide) {
    if (task.divisor != 1) divide(task.dtype, at(step.target), step.bytes, task.divisor);
  } else if (std::byte* const into = at(step.target), * const from = at(step.left); into != from) {
    std::memcpy(into, from, step.bytes);
  }
}

std::vector<int> GroupSegment::awaited() const {
  std::vector<int> awaited;
  for (size_t member = arrivals_; is_waiting_ && member < ranks_.size(); ++member) {
    if (!has_arrived(member)) awaited.push_back(ranks_[member]);
  }
  return awaited;
}

void GroupSegment::close() {
  if (std::exchange(is_waiting_, false)) header(member_).round.store(0);
  disarm();
  is_in_use_ = false;
  mapping_.reset();
  channels_.clear();
  // Member 0's segment may have come, and never have been taken.
  if (const auto first = worker_.find_default_channel(ranks_[0])) {
    first->with_direct([&](DirectAccess& direct) { direct.take_shared(context_); });
  }
}

}  // namespace ranklink
