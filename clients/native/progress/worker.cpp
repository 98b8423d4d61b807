#include "progress/worker.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>

#include <algorithm>

namespace ranklink {
namespace {

// A wait polls only its own channel for this long, which covers a round trip in shared memory.
constexpr Duration kGlance = 3us;
constexpr int kPollsPerClock = 8;
// Then it also serves the other channels and yields, this often. It does either at every turn
// while that finds something to do.
constexpr Duration kLookAround = 10us;
constexpr Duration kKeepAssisting = 100us;
// A yield that takes this many times the shortest has let another thread run, so ranks may
// outnumber cores.
constexpr int kCrowdedYield = 4;
constexpr int kYieldsUntilAlone = 4;
// After this long with no byte moving it sleeps. Waking costs about a tenth of that.
constexpr Duration kSpin = 500us;

// How often a stalled collective is looked at.
constexpr int kSometimesMs = 5;

constexpr uint64_t kBellId = 0;

}  // namespace

Worker::Worker(int rank, Movement* movement) : rank_(rank), movement_(movement) {
  poller_.watch(bell_.fd(), 0, EPOLLIN, kBellId);
  thread_ = std::thread([this] { run(); });
}

void Worker::stop() {
  if (stopping_.exchange(true)) return;
  wake();
  thread_.join();
  close_default_channels(group_is_closed());
  std::unique_lock lock(mutex_);
  const auto connected = connected_;
  lock.unlock();
  for (const auto& [id, channel] : connected) channel->disconnect();
  poller_.close();
  bell_.close();
  mailbox_.close();
  presence_.unshare();
}

std::vector<std::pair<uint64_t, Silence>> Worker::silent_channels(Duration at_least) {
  std::unique_lock lock(mutex_);
  const std::vector<std::pair<uint64_t, std::shared_ptr<Channel>>> connected(connected_.begin(),
                                                                             connected_.end());
  lock.unlock();
  std::vector<std::pair<uint64_t, Silence>> silent;
  for (const auto& [id, channel] : connected) {
    const Silence silence = channel->silence();
    if (silence.unanswered > 0 && silence.length >= at_least) silent.emplace_back(id, silence);
  }
  return silent;
}

std::shared_ptr<Channel> Worker::make_channel(int peer, Engine engine) {
  return std::make_shared<Channel>(*this, peer, engine);
}

Channel& Worker::default_channel(int peer) {
  std::lock_guard lock(mutex_);
  auto& lane = lanes_[peer];
  if (!lane) {
    lane = std::make_shared<Channel>(*this, peer, Engine::kCaller, lane_matcher_);
    // No other thread has it yet, so the lock order does not apply.
    if (lanes_closed_) lane->close(*lanes_closed_);
  }
  return *lane;
}

void Worker::close_default_channels(const Failure& why) {
  std::unique_lock lock(mutex_);
  if (!lanes_closed_) lanes_closed_ = why;
  const auto lanes = lanes_;
  lock.unlock();
  for (const auto& [peer, lane] : lanes) lane->close(why);
  lane_matcher_->seal(kAnySource, kEveryContext, why);
}

bool Worker::are_lanes_closed() {
  std::lock_guard lock(mutex_);
  return lanes_closed_.has_value();
}

void Worker::post(Channel* channel, const RequestPtr& request) {
  if (request->op != Op::kRecv) return channel->post(request);
  Matcher& matcher = channel ? channel->matcher() : *lane_matcher_;
  if (auto message = matcher.post(request)) {
    (channel ? *channel : default_channel(message->source)).deliver(request, *message);
  }
}

bool Worker::abandon(Channel* channel, const RequestPtr& request, const Failure& why) {
  if (request->op == Op::kRecv) {
    Matcher& matcher = channel ? channel->matcher() : *lane_matcher_;
    if (matcher.withdraw(request, why) || request->done()) return false;
  }
  return (channel ? *channel : default_channel(request->peer)).abandon(request, why);
}

void Worker::undo(Channel* channel, const RequestPtr& request, const Failure& why) {
  abandon(channel, request, why);
  if (request->failure) return;
  request->failure = why;
  (channel ? *channel : default_channel(request->peer)).give_back(*request);
}

bool Worker::glance(Activity& own, Request& request, Time since) {
  if (own.is_threaded()) return false;
  for (Time now = since; now - since < kGlance; now = Clock::now()) {
    for (int polls = 0; polls < kPollsPerClock; ++polls) {
      const bool moved = own.drive(now);
      if (request.done()) return true;
      if (!moved && is_crowded()) return false;
    }
  }
  return false;
}

bool Worker::wait(Activity* own, Request& request, Duration patience) {
  if (request.done()) return true;
  const Time now = Clock::now();
  const Time deadline = now + patience;
  if (own && own->is_threaded()) {
    own->hand_over();
  } else if (!request.has_slept()) {
    const bool is_over = spin(own, request, now, deadline);
    show_polling(false);
    if (is_over) return request.done();
    if (own) own->hand_over();
    hand_over();
  }
  return request.sleep_until(deadline);
}

// False if it is time to sleep.
bool Worker::spin(Activity* own, Request& request, Time now, Time deadline) {
  HotList hot;
  Time moved_at = now, looked_at = now, assisted_at = {};
  for (bool moved = false;;) {
    const bool is_due = now - looked_at > kLookAround;
    if (is_due) looked_at = now;
    if (!moved && (is_due || is_crowded())) now = yield(now);
    show_polling(true);
    moved = own && own->drive(now);
    if (request.done()) return true;
    if (!moved && (!own || is_due || now - assisted_at < kKeepAssisting)) {
      refresh(hot);
      for (const auto& other : hot.activities) {
        if (other.get() != own) moved |= other->assist(now);
      }
      if (request.done()) return true;
      if (moved) assisted_at = now;
    }
    now = Clock::now();
    if (moved) moved_at = now;
    if (now >= deadline) return true;
    if (now - moved_at > kSpin) return false;
  }
}

Time Worker::yield(Time since) {
  sched_yield();
  const Time now = Clock::now();
  const int before = crowding_.load(std::memory_order_relaxed);
  const Duration took = now - since, shortest = shortest_yield_.load(std::memory_order_relaxed);
  if (took < shortest) shortest_yield_.store(took, std::memory_order_relaxed);
  crowding_.store(took > kCrowdedYield * shortest ? kYieldsUntilAlone : std::max(before - 1, 0),
                  std::memory_order_relaxed);
  return now;
}

void Worker::hand_over() {
  HotList hot;
  refresh(hot);
  for (const auto& activity : hot.activities) activity->hand_over();
}

void Worker::refresh(HotList& list) {
  if (list.version == hot_version_.load(std::memory_order_acquire)) return;
  Activities dropped = std::move(list.activities);  // Outlives the lock, as it may be a last owner.
  std::lock_guard lock(mutex_);
  list = {hot_, hot_version_.load(std::memory_order_relaxed)};
}

void Worker::add(std::shared_ptr<Channel> channel) {
  std::lock_guard lock(mutex_);
  connected_.emplace(channel->id(), channel);
}

void Worker::remove(const Channel& channel) {
  set_cold(channel);
  std::lock_guard lock(mutex_);
  connected_.erase(channel.id());
}

void Worker::set_hot(std::shared_ptr<Activity> activity) {
  std::lock_guard lock(mutex_);
  hot_.push_back(std::move(activity));
  ++hot_version_;
  if (std::exchange(parked_, false)) wake();
}

void Worker::set_cold(const Activity& activity) {
  std::lock_guard lock(mutex_);
  std::erase_if(hot_, [&](const auto& hot) { return hot.get() == &activity; });
  ++hot_version_;
}

void Worker::watch(const Channel& channel, int fd, uint32_t before, uint32_t events) {
  poller_.watch(fd, before, events, channel.id());
}

void Worker::run() {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // They are for the threads that Python runs.
  pthread_setname_np(pthread_self(), "ranklink");

  HotList hot;
  while (!stopping_.load()) {
    refresh(hot);
    const Time now = Clock::now();
    Attention attention = Attention::kNone;
    for (const auto& activity : hot.activities) {
      attention = std::max(attention, activity->tend(now));
    }
    if (attention == Attention::kKeepPolling) sched_yield();

    int timeout_ms = attention == Attention::kLookLater ? 1 : 0;
    if (attention <= Attention::kLookSometimes) {
      const bool is_idle = attention == Attention::kNone;
      const uint64_t seen = hot.version;
      if (is_idle) hot = {};
      std::lock_guard lock(mutex_);
      parked_ = is_idle ? hot_.empty() : seen == hot_version_;
      if (parked_) timeout_ms = is_idle ? -1 : kSometimesMs;
    }
    dispatch_events(timeout_ms);
  }
}

void Worker::dispatch_events(int timeout_ms) {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(poller_.fd(), events.data(), events.size(), timeout_ms);
  for (const epoll_event& event : std::span(events.data(), std::max(count, 0))) {
    if (event.data.u64 == kBellId) {
      bell_.clear();
      continue;
    }
    std::unique_lock lock(mutex_);
    parked_ = false;
    const auto found = connected_.find(event.data.u64);
    if (found == connected_.end()) continue;
    const auto channel = found->second;
    lock.unlock();
    channel->on_event();
  }
}

}  // namespace ranklink
