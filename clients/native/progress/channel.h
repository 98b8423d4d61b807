// A protocol and its transport, made safe for threads.
//
// A channel is either armed or polled. An armed channel waits in the worker's epoll set, and waking
// it costs the peer a system call. A polled channel is served by callers while they wait, and
// otherwise by the progress thread. When it has been idle for a moment, it is armed again.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "progress/activity.h"
#include "protocol/protocol.h"

namespace ranklink {

class Worker;

// Who moves a channel's bytes while a caller waits.
enum class Engine { kCaller, kProgressThread };

// How long a NIC is given to finish with a buffer. A software NIC moves 16 MiB in about a second.
constexpr Duration nic_timeout(uint64_t bytes) {
  return std::chrono::milliseconds(1000 + (bytes >> 14));
}

class Channel final : public Activity,
                      public DeviceUser,
                      public std::enable_shared_from_this<Channel> {
 public:
  // A default channel is given the matcher that all default channels share.
  Channel(Worker& worker, int peer, Engine engine, std::shared_ptr<Matcher> shared = nullptr);

  uint64_t id() const { return id_; }
  int peer() const { return peer_; }
  bool is_threaded() const override { return engine_ == Engine::kProgressThread; }
  Matcher& matcher() const { return protocol_.matcher(); }

  void connect(std::unique_ptr<Transport> transport);
  // These three are for a transport that heals. reconnect() gives it the successor's connection, or
  // hangs that up if the channel is over.
  void reconnect(std::unique_ptr<Transport> successor);
  bool is_disconnected();
  void stop_healing();
  bool was_connected() const { return was_connected_.load(std::memory_order_relaxed); }

  // Whether device buffers are, or may yet be, carried without staging.
  bool may_reach_devices();

  void post(const RequestPtr& request);
  // As post(), but leaves the sending to a post() that follows at once.
  void queue(const RequestPtr& request);
  void deliver(const RequestPtr& receive, Message& message);
  // Fails a request. If it is a send, put, get or notify that had started, this breaks the channel
  // or only the request's subgroup, and returns true.
  bool abandon(const RequestPtr& request, const Failure& why);
  // Fails a send or receive, and breaks nothing. Follow it with reclaim().
  void cancel(const RequestPtr& request, const Failure& why);
  // Returns once no NIC can touch a cancelled request's buffer. That is forced at the deadline.
  void reclaim(const RequestPtr& request, const Failure& why, Time deadline);
  // Undoes a receive or wait that has succeeded.
  void give_back(const Request& request);
  void close_context(uint64_t context, const Seal& seal);

  // Calls `use` with the transport's DirectAccess, and returns whether it has one.
  bool with_direct(const std::function<void(DirectAccess&)>& use);
  // It rises with each frame for the peer, and needs no lock.
  uint64_t frames_pushed() const { return protocol_.frames_pushed(); }
  // Whether the transport has taken all of those frames.
  bool has_written_all();
  // Reads the frames that have arrived.
  void catch_up();

  void grant(uint64_t token, const Region& region);
  bool revoke(uint64_t token);
  std::string expose(uint64_t token);
  void learn(uint64_t token, std::string_view keys);

  // Ends the channel from this side, and tells the peer why.
  void close(const Failure& why);
  // For when the daemon says that the peer has closed: reads what the peer sent, then closes.
  void close_after_reading(const Failure& why);
  std::optional<Failure> failure();
  bool is_sending();
  Silence silence();
  // After a close: whether the peer has hung up, and so will do nothing more.
  bool is_released();
  // After a close: frees the transport if the peer has the Close frame, or in any case if
  // `impatient`, but never while the peer is copying from or to this process. Returns
  // is_released().
  bool release(bool impatient);
  // After a close, for a peer that has been excluded: whether it has stopped copying.
  bool fence();
  // For a worker that stops: frees the transport whatever the peer is doing.
  void disconnect();

  bool drive(Time now) override;
  bool assist(Time now) override;
  void hand_over() override;
  NextPoll poll_in_background(Time now) override;
  // For the progress thread.
  void on_event();

  Copier& copier() override;
  void resume() override;

 private:
  // Polling threads retake the lock in a tight loop, so try_lock() fails while a thread is waiting.
  class Lock {
   public:
    void lock();
    bool try_lock() { return queueing_.load(std::memory_order_relaxed) == 0 && mutex_.try_lock(); }
    void unlock() { mutex_.unlock(); }

   private:
    std::mutex mutex_;
    std::atomic<int> queueing_ = 0;
  };

  // Runs a step of the protocol, and fails the channel if it throws. Returns the step's result, or
  // true if it has none or has thrown.
  template <class Step>
  bool catching(Step step);
  std::weak_ptr<DeviceWaiter> as_waiter() override { return weak_from_this(); }
  bool progress();
  bool try_cancel(const RequestPtr& request, const Failure& why);
  void read_events();
  void read_remains();
  void read_until_idle();
  Healing* healing() const { return transport_ ? transport_->healing() : nullptr; }
  bool poll_or_arm(Time now, Duration idle_limit);
  void start_work();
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
