#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "base/mailbox.h"
#include "base/poller.h"
#include "progress/channel.h"
#include "progress/transfer_times.h"
#include "transport/polling_flag.h"

namespace ranklink {

// One rank's channels, and the progress thread that serves them while no caller does.
// Lock order: a channel, then a matcher or the worker.
class Worker {
 public:
  // `transfer_times` must outlive the worker.
  explicit Worker(int rank, TransferTimes* transfer_times = nullptr);
  ~Worker() { stop(); }
  // Ends the progress thread and every channel.
  void stop();

  int rank() const { return rank_; }
  uint64_t next_id() { return ++last_id_; }
  const PollingFlag& polling_flag() const { return polling_flag_; }
  // For a caller that is about to poll, or has stopped.
  void show_polling(bool is_polling) { polling_flag_.show(is_polling && !is_oversubscribed()); }
  Mailbox& mailbox() { return mailbox_; }
  Copier& copier() { return copier_; }
  void record_transfer(int peer) {
    if (transfer_times_) transfer_times_->record(peer);
  }

  std::vector<std::shared_ptr<Channel>> connected_channels();
  // All default channels share the group matcher, so that a receive can take a message from any
  // source.
  std::shared_ptr<Channel> default_channel(int peer);
  // Null if default_channel() has not been called for that peer.
  std::shared_ptr<Channel> find_default_channel(int peer);
  // Also closes the default channels that are made later.
  void close_default_channels(const Failure& why);
  bool are_default_channels_closed();
  // The peers whose default channels have failed.
  std::vector<int> failed_default_channels();
  // These two are for a job's next group. The first undoes close_default_channels() for later
  // channels, and the second closes a channel and forgets it.
  void reopen_default_channels();
  void reset_default_channel(int peer, const Failure& why);
  Matcher& group_matcher() { return *group_matcher_; }

  // `channel` is null for a receive from any source.
  void post(Channel* channel, const RequestPtr& request);
  bool abandon(Channel* channel, const RequestPtr& request, const Failure& why);
  // Fails a receive or wait, even one that has succeeded. The next gets its message or notify.
  void undo(Channel* channel, const RequestPtr& request, const Failure& why);
  // Polls so briefly that the caller may keep the GIL. Returns whether the request is done.
  bool poll_briefly(Activity& own, Request& request, Time since);
  // Polls for a moment, then sleeps. Returns whether the request is done.
  bool wait(Activity* own, Request& request, Duration limit);
  // Leaves all polling to the progress thread, for a caller that will wait in some other way.
  void hand_over();

  // For activities, under their own lock.
  void add(std::shared_ptr<Channel> channel);
  void remove(const Channel& channel);
  void add_polled(std::shared_ptr<Activity> activity);
  void remove_polled(const Activity& activity);
  const Poller& poller() const { return poller_; }
  void wake() { wakeup_.signal(); }

 private:
  using Activities = pool::Vector<std::shared_ptr<Activity>>;

  // A thread's own copy of the polled activities, which it can use without the worker's lock.
  struct PolledList {
    Activities activities;
    uint64_t version = 0;
  };

  void refresh(PolledList& list);
  bool spin(Activity* own, Request& request, Time now, Time deadline);
  bool is_oversubscribed() const { return oversubscription_.load(std::memory_order_relaxed) > 0; }
  bool must_yield(const Activity* own) const {
    return is_oversubscribed() && !(own && own->awaits_other_cores());
  }
  Time yield(Time since);
  void run();
  void dispatch_events(int timeout_ms);

  const int rank_;
  TransferTimes* const transfer_times_;
  std::atomic<uint64_t> last_id_ = 0;
  PollingFlag polling_flag_;
  Mailbox mailbox_;
  Copier copier_;
  EventFd wakeup_;
  Poller poller_;
  const std::shared_ptr<Matcher> group_matcher_ = std::make_shared<Matcher>();

  std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<Channel>> connected_;
  std::map<int, std::shared_ptr<Channel>> default_channels_;
  std::optional<Failure> default_channels_closed_;
  Activities polled_;
  std::atomic<uint64_t> polled_version_ = 0;
  bool parked_ = false;  // The progress thread sleeps, and must be woken for new work.

  std::atomic<int> oversubscription_ =
      0;  // Above 0 while other threads want a waiting caller's core.
  std::atomic<Duration> shortest_yield_ = Duration(1us);
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace ranklink
