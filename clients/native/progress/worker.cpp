#include "progress/worker.h"

#include <sched.h>

#include <algorithm>

#include "base/process.h"

namespace ranklink {
namespace {

// A wait polls only its own channel for this long, which covers a round trip in shared memory.
constexpr Duration kBriefPoll = 3us;
constexpr int kPollsPerClock = 8;
// After that it also polls the other channels, and yields, this often. It does each in every round
// for as long as doing so finds work.
constexpr Duration kAssistInterval = 10us;
constexpr Duration kKeepAssisting = 100us;
// A yield that takes this many times as long as the shortest has let another thread run, so ranks
// may outnumber cores.
constexpr int kSlowYieldFactor = 4;
constexpr int kQuickYieldsToRecover = 4;
// After this long with no byte moving, a wait sleeps. Waking costs about a tenth of that.
constexpr Duration kSpin = 500us;

// How often the progress thread checks a stalled collective.
constexpr int kOccasionallyMs = 5;

constexpr uint64_t kWakeupId = 0;

}  // namespace

Worker::Worker(int rank, TransferTimes* transfer_times)
    : rank_(rank), transfer_times_(transfer_times) {
  poller_.watch(wakeup_.fd(), 0, EPOLLIN, kWakeupId);
  thread_ = std::thread([this] { run(); });
}

void Worker::stop() {
  if (stopping_.exchange(true)) return;
  wake();
  thread_.join();
  close_default_channels(group_is_closed());
  for (const auto& channel : connected_channels()) channel->disconnect();
  poller_.close();
  wakeup_.close();
  mailbox_.close();
  polling_flag_.unshare();
}

std::vector<std::shared_ptr<Channel>> Worker::connected_channels() {
  std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Channel>> channels;
  for (const auto& [id, channel] : connected_) channels.push_back(channel);
  return channels;
}

std::shared_ptr<Channel> Worker::default_channel(int peer) {
  std::lock_guard lock(mutex_);
  auto& channel = default_channels_[peer];
  if (!channel) {
    channel = std::make_shared<Channel>(*this, peer, Engine::kCaller, group_matcher_);
    // No other thread has the channel yet, so the lock order does not apply.
    if (default_channels_closed_) channel->close(*default_channels_closed_);
  }
  return channel;
}

std::shared_ptr<Channel> Worker::find_default_channel(int peer) {
  std::lock_guard lock(mutex_);
  const auto found = default_channels_.find(peer);
  return found == default_channels_.end() ? nullptr : found->second;
}

void Worker::close_default_channels(const Failure& why) {
  std::unique_lock lock(mutex_);
  if (!default_channels_closed_) default_channels_closed_ = why;
  const auto channels = default_channels_;
  lock.unlock();
  for (const auto& [peer, channel] : channels) channel->close(why);
  group_matcher_->seal(kAnySource, kEveryContext, why);
}

bool Worker::are_default_channels_closed() {
  std::lock_guard lock(mutex_);
  return default_channels_closed_.has_value();
}

std::vector<int> Worker::failed_default_channels() {
  std::unique_lock lock(mutex_);
  const auto channels = default_channels_;
  lock.unlock();
  std::vector<int> peers;
  for (const auto& [peer, channel] : channels) {
    if (channel->failure()) peers.push_back(peer);
  }
  return peers;
}

void Worker::reopen_default_channels() {
  group_matcher_->unseal(kAnySource);
  std::lock_guard lock(mutex_);
  default_channels_closed_.reset();
}

void Worker::reset_default_channel(int peer, const Failure& why) {
  default_channel(peer)->close(why);
  group_matcher_->unseal(peer);
  std::lock_guard lock(mutex_);
  default_channels_.erase(peer);
}

void Worker::post(Channel* channel, const RequestPtr& request) {
  if (request->op != Op::kRecv) return channel->post(request);
  Matcher& matcher = channel ? channel->matcher() : *group_matcher_;
  if (auto message = matcher.post(request)) {
    (channel ? *channel : *default_channel(message->source)).deliver(request, *message);
  }
}

bool Worker::abandon(Channel* channel, const RequestPtr& request, const Failure& why) {
  if (request->op == Op::kRecv) {
    Matcher& matcher = channel ? channel->matcher() : *group_matcher_;
    if (matcher.withdraw(request, why) || request->done()) return false;
  }
  return (channel ? *channel : *default_channel(request->peer)).abandon(request, why);
}

void Worker::undo(Channel* channel, const RequestPtr& request, const Failure& why) {
  abandon(channel, request, why);
  if (request->failure) return;
  request->failure = why;
  (channel ? *channel : *default_channel(request->peer)).give_back(*request);
}

bool Worker::poll_briefly(Activity& own, Request& request, Time since) {
  if (own.is_threaded()) return false;
  for (Time now = since; now - since < kBriefPoll; now = Clock::now()) {
    for (int polls = 0; polls < kPollsPerClock; ++polls) {
      const bool moved = own.drive(now);
      if (request.done()) return true;
      if (!moved && must_yield(&own)) return false;
    }
  }
  return false;
}

bool Worker::wait(Activity* own, Request& request, Duration limit) {
  if (request.done()) return true;
  const Time now = Clock::now();
  const Time deadline = now + limit;
  // Polling for a device's buffer would only take a core from the threads that stage it.
  if (own && (own->is_threaded() || request.buffer().is_on_device())) {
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
  PolledList polled;
  Time moved_at = now, looked_at = now, assisted_at = {};
  for (bool moved = false;;) {
    const bool is_due = now - looked_at > kAssistInterval;
    if (is_due) looked_at = now;
    if (!moved && (is_due || must_yield(own))) now = yield(now);
    show_polling(true);
    moved = own && own->drive(now);
    if (request.done()) return true;
    if (!moved && (!own || is_due || now - assisted_at < kKeepAssisting)) {
      refresh(polled);
      for (const auto& other : polled.activities) {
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
  const int before = oversubscription_.load(std::memory_order_relaxed);
  const Duration took = now - since, shortest = shortest_yield_.load(std::memory_order_relaxed);
  if (took < shortest) shortest_yield_.store(took, std::memory_order_relaxed);
  oversubscription_.store(
      took > kSlowYieldFactor * shortest ? kQuickYieldsToRecover : std::max(before - 1, 0),
      std::memory_order_relaxed);
  return now;
}

void Worker::hand_over() {
  PolledList polled;
  refresh(polled);
  for (const auto& activity : polled.activities) activity->hand_over();
}

void Worker::refresh(PolledList& list) {
  if (list.version == polled_version_.load(std::memory_order_acquire)) return;
  // The old list may be an activity's last owner, so it is freed after the lock is released.
  Activities dropped = std::move(list.activities);
  std::lock_guard lock(mutex_);
  list = {polled_, polled_version_.load(std::memory_order_relaxed)};
}

void Worker::add(std::shared_ptr<Channel> channel) {
  std::lock_guard lock(mutex_);
  connected_.emplace(channel->id(), channel);
}

void Worker::remove(const Channel& channel) {
  remove_polled(channel);
  std::lock_guard lock(mutex_);
  connected_.erase(channel.id());
}

void Worker::add_polled(std::shared_ptr<Activity> activity) {
  std::lock_guard lock(mutex_);
  polled_.push_back(std::move(activity));
  ++polled_version_;
  if (std::exchange(parked_, false)) wake();
}

void Worker::remove_polled(const Activity& activity) {
  std::lock_guard lock(mutex_);
  std::erase_if(polled_, [&](const auto& polled) { return polled.get() == &activity; });
  ++polled_version_;
}

void Worker::run() {
  become_background_thread("ranklink");

  PolledList polled;
  while (!stopping_.load()) {
    refresh(polled);
    const Time now = Clock::now();
    NextPoll next_poll = NextPoll::kNever;
    for (const auto& activity : polled.activities) {
      next_poll = std::max(next_poll, activity->poll_in_background(now));
    }
    if (next_poll == NextPoll::kAfterYield) sched_yield();

    int timeout_ms = next_poll == NextPoll::kSoon ? 1 : 0;
    if (next_poll <= NextPoll::kOccasionally) {
      const bool is_idle = next_poll == NextPoll::kNever;
      const uint64_t seen = polled.version;
      if (is_idle) polled = {};
      std::lock_guard lock(mutex_);
      parked_ = is_idle ? polled_.empty() : seen == polled_version_;
      if (parked_) timeout_ms = is_idle ? -1 : kOccasionallyMs;
    }
    dispatch_events(timeout_ms);
  }
}

void Worker::dispatch_events(int timeout_ms) {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(poller_.fd(), events.data(), events.size(), timeout_ms);
  for (const epoll_event& event : std::span(events.data(), std::max(count, 0))) {
    if (event.data.u64 == kWakeupId) {
      wakeup_.clear();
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
