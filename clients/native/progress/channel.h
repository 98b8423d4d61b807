// A protocol and its transport, made safe for threads.
//
// A channel is either cold or hot. A cold one is armed in the worker's epoll set, and its peer pays
// a system call to wake it. A hot one is polled: by callers while they wait, and by the progress
// thread once no caller has for a moment. Idle channels cool down.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "progress/activity.h"
#include "protocol/protocol.h"

namespace ranklink {

class Worker;

// Who moves a channel's bytes while a caller waits.
enum class Engine { kCaller, kProgressThread };

// How long a NIC is given to finish with a buffer. A software one moves 16 MiB in about a second.
constexpr Duration nic_timeout(uint64_t bytes) {
  return std::chrono::milliseconds(1000 + (bytes >> 14));
}

class Channel final : public Activity, public std::enable_shared_from_this<Channel> {
 public:
  // With a `shared` matcher it is a lane.
  Channel(Worker& worker, int peer, Engine engine, std::shared_ptr<Matcher> shared = nullptr);

  uint64_t id() const { return id_; }
  int peer() const { return peer_; }
  bool is_threaded() const override { return engine_ == Engine::kProgressThread; }
  Matcher& matcher() const { return protocol_.matcher(); }

  void connect(std::unique_ptr<Transport> transport);
  bool was_connected() const { return was_connected_.load(std::memory_order_relaxed); }

  void post(const RequestPtr& request);
  // For a request that a post() follows at once.
  void queue(const RequestPtr& request);
  void deliver(const RequestPtr& receive, Message& message);
  // Ends a request. A send, put, get or notify that had started breaks the channel or, if it is a
  // subgroup's, that group's use of it; the result is then true.
  bool abandon(const RequestPtr& request, const Failure& why);
  // Ends a send or receive, and breaks nothing. Follow it with reclaim().
  void cancel(const RequestPtr& request, const Failure& why);
  // Returns once no NIC can touch a cancelled request's buffer. That is forced at the deadline.
  void reclaim(const RequestPtr& request, const Failure& why, Time deadline);
  // Undoes a receive or wait that has succeeded.
  void give_back(const Request& request);
  void close_context(uint64_t context, const Seal& seal);

  void grant(uint64_t token, const Region& region);
  bool revoke(uint64_t token);
  std::string expose(uint64_t token);
  void learn(uint64_t token, std::string_view keys);

  // Ends the channel from this side, and tells the peer why.
  void close(const Failure& why);
  // Ends it on the daemon's word that the peer has, after reading what the peer sent.
  void close_after_reading(const Failure& why);
  std::optional<Failure> failure();
  bool is_sending();
  Silence silence();
  // After a close: whether the peer has hung up, and so will do nothing more.
  bool is_released();
  // After a close: lets go of the transport if the peer has the goodbye, or regardless when
  // `impatient`, but never while the peer is copying from or to this process. Returns
  // is_released().
  bool release(bool impatient);
  // For a worker that stops: lets go of the transport whatever the peer is doing.
  void disconnect();

  bool drive(Time now) override;
  bool assist(Time now) override;
  void hand_over() override;
  NextPoll poll_in_background(Time now) override;
  // For the progress thread.
  void on_event();

 private:
  // Pollers retake the lock in a tight loop, so they stand back for anyone who is queueing.
  class Lock {
   public:
    void lock();
    bool try_lock() { return queueing_.load(std::memory_order_relaxed) == 0 && mutex_.try_lock(); }
    void unlock() { mutex_.unlock(); }

   private:
    std::mutex mutex_;
    std::atomic<int> queueing_ = 0;
  };

  // Runs a step of the protocol, and ends the channel if it throws.
  template <class Step>
  bool catching(Step step);
  bool progress();
  bool try_cancel(const RequestPtr& request, const Failure& why);
  void read_events();
  bool poll_or_arm(Time now, Duration idle_limit);
  void start_work();
  void poll_if_disarmed();
  void end(const Failure& why);
  void abort(const Failure& why);
  void drop_transport();
  void start_polling();
  bool try_arm();
  void watch(uint32_t events);

  Worker& worker_;
  const uint64_t id_;
  const int peer_;
  const Engine engine_;
  std::atomic<Time> caller_seen_ = {};
  std::atomic<bool> was_connected_ = false;

  Lock lock_;
  std::unique_ptr<Transport> transport_;
  Protocol protocol_;
  bool is_polled_ = false;
  uint32_t watched_ = 0;
  Time active_at_ = {};
};

}  // namespace ranklink
