#include "collective/sequencer.h"

#include <algorithm>

#include "base/dtype.h"

namespace ranklink {
namespace {

// Ranks that disagree match none of each other's messages, so all of them stall. After this long
// each rank sends its signature to the next in a Probe, and some pair of neighbours must differ.
constexpr Duration kProbeAfter = 100ms;

// The next round of a collective tends to follow at once.
constexpr Duration kSegmentLinger = 100us;

// A larger window would take too much of the pinned pool.
constexpr uint64_t kMaxMirrorBytes = 16 << 20;
// Messages up to this size are eager, and so never go by a NIC.
constexpr uint64_t kAlwaysMirroredBytes = 256 << 10;
// The time of a smaller message says little about a link's bandwidth.
constexpr uint64_t kTimedStepBytes = 32 << 10;

}  // namespace

Sequencer::Sequencer(Worker& worker, std::vector<int> ranks, int rank, uint64_t context)
    : worker_(worker),
      id_(worker.next_id()),
      ranks_(std::move(ranks)),
      rank_(rank),
      context_(context) {
  if (!is_subgroup(context)) return;
  std::vector<int> others = ranks_;
  std::erase(others, worker.rank());
  worker.group_matcher().open(context, std::move(others));
  worker.group_matcher().open(collectives_of(context), {});
}

void Sequencer::post(Run run) {
  std::lock_guard lock(mutex_);
  if (failure_) return run.request->fail(*failure_);
  runs_without_caller_ += !run.has_caller;
  runs_.push_back(std::move(run));
  advance();
}

bool Sequencer::is_busy() {
  std::lock_guard lock(mutex_);
  return runs_without_caller_ > 0;
}

bool Sequencer::uses_segment() {
  std::lock_guard lock(mutex_);
  return segment_.is_in_use();
}

// Returns whether any step started or ended.
bool Sequencer::advance() {
  has_moved_ = false;
  while (!runs_.empty() && !stop_reason_) {
    Run& run = runs_.front();
    const auto tasks = run.recording ? std::span<const Task>(run.recording->tasks)
                                     : std::span<const Task>(&run.task, 1);
    for (; at_.task < tasks.size(); at_ = {at_.task + 1}) {
      if (!run_task(tasks[at_.task])) return has_moved_;
    }
    if (!have_completed(in_background_)) break;
    at_ = {};
    runs_without_caller_ -= !run.has_caller;
    run.request->complete();
    runs_.pop_front();
    has_moved_ = true;
  }
  return has_moved_;
}

bool Sequencer::run_task(const Task& task) {
  if (task.kind == Task::Kind::kWait) {
    collect(in_background_);
    return !stop_reason_ && std::ranges::count(in_background_, task.awaited, &Posted::task) == 0;
  }
  if (!at_.has_begun && !begin(task)) return false;
  if (runs_.front().request->after && !is_stream_ready()) return false;
  if (at_.is_in_segment) {
    if (const auto is_done = run_in_segment(task)) return *is_done;
  }
  const Program& program = *task.program;
  const auto& passes =
      takes_shortcuts_ && !program.shortcut.empty() ? program.shortcut : program.passes;
  for (; at_.pass < passes.size(); ++at_.pass, at_.repeat = 0) {
    if (program.has_even_splits && at_.pass + 1 == passes.size()) {
      if (!have_completed(receives_)) return false;
      if (common_flags_ & Frame::kEvenSplits) break;
    }
    if (task.has_device && !run_device_pass(task, passes[at_.pass])) return false;
    for (; at_.repeat < passes[at_.pass].repeats; ++at_.repeat, at_.step = 0) {
      if (!run_pass(task, passes[at_.pass])) return false;
    }
  }
  if (!have_completed(receives_) || !have_completed(sends_)) return false;
  // Every member has now heard from all the others, so they all decide alike.
  if (task.kind == Task::Kind::kCollective) takes_shortcuts_ = common_flags_ & Frame::kShortcuts;
  return true;
}

// Empty if the collective must go by messages after all.
std::optional<bool> Sequencer::run_in_segment(const Task& task) {
  using enum GroupSegment::Result;
  const auto result = segment_.run(task, signature_, has_moved_);
  if (result == kMismatch) {
    stop({.peer = segment_.disagreement().peer, .theirs = segment_.disagreement().theirs});
  }
  if (result != kNeedsMessages) return result == kDone;
  at_.is_in_segment = false;
  return std::nullopt;
}

bool Sequencer::begin(const Task& task) {
  signature_ = task.signature;
  if (task.kind == Task::Kind::kCollective) {
    signature_.tag |= ++number_ << Signature::kNumberShift;
    if (member_lost_) {
      stop({.failure = member_lost_});
      return false;
    }
    at_.is_in_segment = segment_.begin(number_);
    common_flags_ = Frame::kShortcuts | (task.program->has_even_splits ? Frame::kEvenSplits : 0);
  }
  const Run& run = runs_.front();
  const uint64_t needed = std::max(task.program->scratch_bytes,
                                   takes_shortcuts_ ? task.program->shortcut_scratch_bytes : 0);
  // The kernels run on the host, and so have no use for scratch memory on a device.
  const bool has_scratch = run.recording && !run.recording->scratch.is_on_device() &&
                           run.recording->scratch.size >= needed;
  try {
    if (!has_scratch && own_scratch_.size() < needed) {
      own_scratch_ = {};
      own_scratch_.resize(needed);
    }
  } catch (const std::bad_alloc&) {
    stop({worker_.rank(), Failure{Code::kUnavailable, "there is no memory for scratch space"}});
    return false;
  }
  scratch_ =
      has_scratch ? run.recording->scratch : host_buffer(own_scratch_.data(), own_scratch_.size());
  return at_.has_begun = true;
}

bool Sequencer::is_stream_ready() {
  Request& request = *runs_.front().request;
  DeviceWork& work = *request.after;
  if (!has_ended(work)) {
    at_.has_awaited_stream = true;
    return false;
  }
  // A rank comes to a collective when its device does, however early the call was made.
  if (std::exchange(at_.has_awaited_stream, false)) request.span_start = Clock::now();
  if (work.failure()) stop({worker_.rank(), work.failure()});
  return !stop_reason_;
}

// Runs every repeat, and returns whether the results are on the device.
bool Sequencer::run_device_pass(const Task& task, const Pass& pass) try {
  if (!std::exchange(at_.has_begun_pass, true) &&
      !suits_mirror(mirror_.emplace(*this, task, pass), pass)) {
    mirror_.reset();
  }
  for (; at_.repeat < pass.repeats; ++at_.repeat, at_.step = 0) {
    if ((mirror_ && !mirror_->load()) || !run_pass(task, pass)) return false;
    if (!device_steps_.allow(Step::After::kEverything)) return false;
    if (!have_completed(receives_) || !have_completed(sends_)) return false;
    if (mirror_) mirror_->store();
  }
  if (mirror_ && !mirror_->is_stored()) return false;
  mirror_.reset();
  at_.has_begun_pass = false;
  return true;
} catch (const Failure& why) {
  stop({worker_.rank(), why});
  return false;
} catch (const std::bad_alloc&) {
  stop({worker_.rank(), Failure{Code::kUnavailable, "there is no host memory for staging"}});
  return false;
}

bool Sequencer::suits_mirror(const PassMirror& mirror, const Pass& pass) {
  if (mirror.window_bytes() <= kAlwaysMirroredBytes) return true;
  return mirror.window_bytes() <= kMaxMirrorBytes &&
         std::ranges::none_of(pass.steps, [&](const Step& step) {
           return step.kind <= Step::Kind::kReduce &&
                  worker_.default_channel(step.peer)->may_reach_devices();
         });
}

bool Sequencer::run_pass(const Task& task, const Pass& pass) {
  for (; at_.step < pass.steps.size(); ++at_.step) {
    const Step& step = pass.steps[at_.step];
    if (task.has_device && !device_steps_.allow(step.after)) return false;
    if (step.after != Step::After::kNothing && !have_completed(receives_)) return false;
    if (step.after == Step::After::kEverything && !have_completed(sends_)) return false;
    start(task, pass, step);
    has_moved_ = true;
  }
  return true;
}

Buffer Sequencer::locate(const Task& task, const Pass& pass, AreaOffset where,
                         uint64_t size) const {
  if (where.area == Area::kScratch) return scratch_.slice(where.offset, size);
  if (task.has_device) [[unlikely]] {
    if (size == 0) return {};
    if (const auto mirrored = mirror_ ? mirror_->find(where, size) : std::nullopt) return *mirrored;
  }
  return task.operand(where.area).slice(at_.repeat * pass.stride + where.offset, size);
}

void Sequencer::compute(const Task& task, const Pass& pass, const Step& step) {
  const auto at = [&](AreaOffset where) { return locate(task, pass, where, step.bytes); };
  const Buffer target = at(step.target), left = at(step.left), right = at(step.right);
  if (step.kind == Step::Kind::kCopy && target.data == left.data) return;
  if (step.kind == Step::Kind::kDivide && task.divisor == 1) return;
  if (target.is_on_device() || left.is_on_device() || right.is_on_device()) {
    device_steps_.start(task, step.kind, target, left, right);
  } else if (step.kind == Step::Kind::kCopy) {
    copy_bytes(target, left);
  } else if (step.kind == Step::Kind::kCombine) {
    task.kernel(target.host(), left.host(), right.host(), step.bytes);
  } else {
    divide(task.dtype, target.host(), step.bytes, task.divisor);
  }
}

void Sequencer::start(const Task& task, const Pass& pass, const Step& step) {
  if (step.kind > Step::Kind::kReduce) return compute(task, pass, step);
  const auto at = [&](AreaOffset where) { return locate(task, pass, where, step.bytes); };
  const bool is_send = step.kind == Step::Kind::kSend;
  auto request = make_request(is_send ? Op::kSend : Op::kRecv, step.peer);
  request->context = context_ + (task.kind == Task::Kind::kCollective);
  request->key = signature_.tag;
  request->detail = signature_.detail;
  request->dtype = task.dtype;
  if (task.kind == Task::Kind::kCollective) request->flags = common_flags_;
  request->whole = {at(is_send ? step.left : step.target)};
  if (task.has_device) request->use = RemoteAccess::Use::kDeviceMessage;
  if (step.kind == Step::Kind::kReduce) {
    const Buffer target = request->buffer(), left = at(step.left);
    if (target.is_on_device() || left.is_on_device()) {
      device_steps_.start_reduction(task, request, target, left);
    } else {
      request->reduction = {task.kernel, left.host(), element_bytes(task.dtype)};
    }
  }
  if (step.bytes >= kTimedStepBytes) {
    if (Timeline* timeline = runs_.front().request->timeline) [[unlikely]] {
      request->time_in(timeline, static_cast<uint8_t>(request->op));
    }
  }
  auto& known = default_channels_[step.peer];
  if (!known) known = worker_.default_channel(step.peer);
  Channel& channel = *known;
  // Messages to one peer leave together, in one system call.
  const Step* next = at_.step + 1 < pass.steps.size() ? &step + 1 : nullptr;
  if (is_send && next && next->kind == step.kind && next->peer == step.peer &&
      next->after == Step::After::kNothing) {
    channel.queue(request);
  } else {
    worker_.post(&channel, request);
  }
  auto& posted = task.kind == Task::Kind::kBackgroundMessage ? in_background_
                 : is_send                                   ? sends_
                                                             : receives_;
  posted.push_back({std::move(request), &channel, at_.task});
}

void Sequencer::collect(std::vector<Posted>& posted) {
  std::erase_if(posted, [&](const Posted& each) {
    if (!each.request->done()) return false;
    if (each.request->failure) stop({each.channel->peer(), each.request->failure});
    if (&posted == &receives_) common_flags_ &= each.request->flags;
    return has_moved_ = true;
  });
}

void Sequencer::stop(StopReason stop_reason) {
  if (stop_reason_) return;
  stop_reason_ = std::move(stop_reason);
  worker_.mailbox().post({id_});
}

bool Sequencer::drive(Time now) {
  caller_seen_.store(now, std::memory_order_relaxed);
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return false;
  segment_.disarm();
  bool moved = false;
  const Channel* driven = nullptr;
  for (const auto* posted : {&receives_, &sends_, &in_background_}) {
    for (const auto& [request, channel, task] : *posted) {
      if (request->done() || channel == driven) continue;
      moved |= channel->drive(now);
      driven = channel;
    }
  }
  return advance() || moved;
}

bool Sequencer::awaits_other_cores() const { return segment_.awaits_other_cores(); }

bool Sequencer::assist(Time) {
  std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && advance();
}

void Sequencer::resume() {
  std::lock_guard lock(mutex_);
  advance();
}

void Sequencer::hand_over() {
  caller_seen_.store({}, std::memory_order_relaxed);
  std::lock_guard lock(mutex_);
  advance();
  arm_segment();
  if (!runs_.empty() && !std::exchange(is_polled_, true)) worker_.add_polled(shared_from_this());
}

NextPoll Sequencer::poll_in_background(Time now) {
  if (now - caller_seen_.load(std::memory_order_relaxed) < kCallerGrace) {
    return NextPoll::kSoon;
  }
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return NextPoll::kAfterYield;
  segment_.disarm();
  const bool moved = advance();
  if (!runs_.empty()) {
    check_stall(now);
    if (moved) {
      moved_in_background_at_ = now;
      return NextPoll::kAtOnce;
    }
    const bool lingers = segment_.is_waiting() && now - moved_in_background_at_ < kSegmentLinger;
    if (lingers) return NextPoll::kAfterYield;
    arm_segment();
    return NextPoll::kOccasionally;
  }
  if (std::exchange(is_polled_, false)) worker_.remove_polled(*this);
  return NextPoll::kNever;
}

void Sequencer::arm_segment() {
  while (segment_.is_waiting() && !stop_reason_ && !segment_.arm()) advance();
}

void Sequencer::check_stall(Time now) {
  if (std::exchange(watched_number_, number_) != number_) watched_since_ = now;
  if (now >= runs_.front().deadline) return stop({});
  // A failed step must not wait behind a step that will never complete.
  for (auto* posted : {&receives_, &sends_, &in_background_}) collect(*posted);
  if (signature_.detail == 0 || ranks_.size() == 1) return;

  Matcher& matcher = worker_.group_matcher();
  if (const auto seal = matcher.failure_up_to(collectives_of(context_), number_))
    return stop({.failure = seal});
  if (segment_.is_waiting()) {
    const auto sealed = segment_.find_sealed();
    // Once all have arrived, a member may finish and close before this one has noticed.
    if (sealed && !segment_.awaited().empty()) return stop({sealed->peer, sealed->why});
  }
  if (now - watched_since_ < kProbeAfter) return;
  if (std::exchange(probed_number_, number_) != number_) {
    const int next = ranks_[(rank_ + 1) % ranks_.size()];
    const auto probe = make_request(Op::kProbe, next);
    probe->context = collectives_of(context_);
    probe->key = signature_.tag;
    probe->detail = signature_.detail;
    worker_.default_channel(next)->post(probe);
  }
  const auto probe = matcher.probe(collectives_of(context_));
  if (probe && (probe->tag ^ signature_.tag) >> Signature::kNumberShift == 0 &&
      (probe->tag != signature_.tag || probe->detail != signature_.detail)) {
    const int previous = ranks_[(rank_ + ranks_.size() - 1) % ranks_.size()];
    stop({.peer = previous, .theirs = Signature{probe->tag, probe->detail}});
  }
}

Sequencer::Status Sequencer::status() {
  std::lock_guard lock(mutex_);
  Status status{number_,
                signature_,
                runs_.empty() ? Time{} : runs_.front().started,
                segment_.awaited(),
                failure_ ? std::nullopt : stop_reason_,
                !runs_.empty() && runs_.front().request->awaits_stream()};
  for (const auto* posted : {&receives_, &sends_, &in_background_}) {
    for (const auto& [request, channel, task] : *posted) {
      if (!request->done()) status.awaited.push_back(channel->peer());
    }
  }
  return status;
}

void Sequencer::fail_unstarted(const Failure& why) {
  std::lock_guard lock(mutex_);
  if (!member_lost_) member_lost_ = why;
}

void Sequencer::abort(const Failure& why) {
  std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = why;
  const uint64_t number = number_ + (runs_.empty() || signature_.detail == 0);
  if (is_subgroup(context_)) worker_.group_matcher().close(collectives_of(context_), why);
  close_context(collectives_of(context_), {why, /*breaks=*/true, number});
  cancel_steps(why);
  segment_.close();
  mirror_.reset();
  device_steps_.clear();
  for (const Run& run : std::exchange(runs_, {})) run.request->fail(why);
  runs_without_caller_ = 0;
  default_channels_.clear();
  own_scratch_ = std::vector<std::byte>();
}

// The default channels stay open, for other groups and for this group's messages.
void Sequencer::cancel_steps(const Failure& why) {
  std::vector<Posted> started;
  uint64_t incoming = 0;
  for (auto* posted : {&receives_, &sends_, &in_background_}) {
    for (Posted& each : std::exchange(*posted, {})) {
      const bool is_receive = each.request->op == Op::kRecv;
      if (is_receive && worker_.group_matcher().withdraw(each.request, why)) continue;
      each.channel->cancel(each.request, why);
      if (!each.request->done()) incoming += each.request->size();
      started.push_back(std::move(each));
    }
  }
  const Time deadline = Clock::now() + nic_timeout(incoming);
  for (const Posted& each : started) each.channel->reclaim(each.request, why, deadline);
}

void Sequencer::close(const Failure& own, const Seal& seal) {
  abort(seal.why);
  worker_.group_matcher().close(context_, own);
  close_context(context_, seal);
}

void Sequencer::close_context(uint64_t context, const Seal& seal) {
  if (worker_.are_default_channels_closed()) return;
  for (const int peer : ranks_) {
    if (peer != worker_.rank()) worker_.default_channel(peer)->close_context(context, seal);
  }
  worker_.group_matcher().forget(context);
}

}  // namespace ranklink
