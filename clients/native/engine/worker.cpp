#include "engine/worker.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>

#include <algorithm>

namespace ranklink {
namespace {

// A wait polls only its own channel for this long, which covers a round trip in shared memory.
// Then it serves the other channels too, and yields, in case ranks outnumber cores.
constexpr Duration kTightSpin = 2us;
// After this long with no byte moving it sleeps. Waking costs about a tenth of that.
constexpr Duration kSpin = 500us;

// How often a stalled collective is looked at.
constexpr int kSometimesMs = 5;

constexpr uint64_t kBellId = 0;

}  // namespace

Worker::Worker(int rank) : rank_(rank) {
  if (!poller_.watch(bell_.fd(), 0, EPOLLIN, kBellId)) {
    throw system_failure("cannot watch an eventfd");
  }
  thread_ = std::thread([this] { run(); });
}

void Worker::stop() {
  if (stopping_.exchange(true)) return;
  wake();
  thread_.join();
  close_lanes({Code::kStale, "the group is closed"});
  std::unique_lock lock(mutex_);
  const auto connected = connected_;
  lock.unlock();
  for (const auto& [id, channel] : connected) channel->disconnect();
  poller_.close();
  bell_.close();
  mailbox_.close();
}

std::shared_ptr<Channel> Worker::make_channel(int peer, Engine engine) {
  return std::make_shared<Channel>(*this, peer, engine, std::make_shared<Matcher>());
}

Channel& Worker::lane(int peer) {
  std::lock_guard lock(mutex_);
  auto& lane = lanes_[peer];
  if (!lane) {
    lane = std::make_shared<Channel>(*this, peer, Engine::kCaller, lane_matcher_);
    // No other thread has it yet, so the lock order does not apply.
    if (lanes_closed_) lane->close(*lanes_closed_);
  }
  return *lane;
}

void Worker::close_lanes(const Failure& why) {
  std::unique_lock lock(mutex_);
  if (!lanes_closed_) lanes_closed_ = why;
  const auto lanes = lanes_;
  lock.unlock();
  for (const auto& [peer, lane] : lanes) lane->close(why);
  lane_matcher_->seal(kAnySource, Matcher::kEveryContext, why);
}

bool Worker::are_lanes_closed() {
  std::lock_guard lock(mutex_);
  return lanes_closed_.has_value();
}

void Worker::post(Channel* channel, const RequestPtr& request) {
  if (request->op != Op::kRecv) return channel->post(request);
  Matcher& matcher = channel ? channel->matcher() : *lane_matcher_;
  if (auto message = matcher.post(request)) {
    (channel ? *channel : lane(message->source)).deliver(request, *message);
  }
}

bool Worker::abandon(Channel* channel, const RequestPtr& request, const Failure& why) {
  if (request->op == Op::kRecv) {
    Matcher& matcher = channel ? channel->matcher() : *lane_matcher_;
    if (matcher.withdraw(request, why) || request->done()) return false;
  }
  return (channel ? *channel : lane(request->peer)).abandon(request, why);
}

bool Worker::wait(Activity* own, Request& request, Duration patience) {
  if (request.done()) return true;
  const Time now = Clock::now();
  const Time deadline = now + patience;
  if (own && own->is_threaded()) {
    own->hand_over();
  } else if (!request.has_slept()) {
    if (spin(own, request, now, deadline)) return request.done();
    if (own) own->hand_over();
    hand_over();
  }
  return request.sleep_until(deadline);
}

// False if it is time to sleep.
bool Worker::spin(Activity* own, Request& request, Time now, Time deadline) {
  HotList hot;
  for (Time moved_at = now;;) {
    bool moved = own && own->drive(now);
    if (request.done()) return true;
    if (!moved && (!own || now - moved_at > kTightSpin)) {
      refresh(hot);
      for (const auto& other : hot.activities) {
        if (other.get() != own) moved |= other->assist(now);
      }
      if (request.done()) return true;
      if (!moved) sched_yield();
    }
    now = Clock::now();
    if (moved) moved_at = now;
    if (now >= deadline) return true;
    if (now - moved_at > kSpin) return false;
  }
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
