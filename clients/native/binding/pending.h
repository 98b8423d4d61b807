// Runs requests for Python. Buffers stay alive while a request may touch them, and the GIL is
// released for a wait or a long copy.
#pragma once

#include <memory>
#include <unordered_map>

#include "binding/devices.h"
#include "binding/recorder.h"
#include "collective/sequencer.h"

namespace ranklink {

// What Python's handles share: a rank's worker and its page.
class Runtime {
 public:
  explicit Runtime(int rank) : worker_(new Worker(rank, &recorder_.transfer_times())) {}
  ~Runtime();

  // Throws in a forked child, which has no progress thread and may have inherited held locks.
  Worker& worker() const;
  bool is_inherited() const { return depth_ != fork_depth(); }

  Recorder& recorder() {
    worker();
    return recorder_;
  }

  Devices& devices() { return devices_; }

  // Keeps the buffers of a request whose Pending is gone, until finished().
  void adopt(uint64_t id, KeepAlive&& keep_alive) { orphans_.emplace(id, std::move(keep_alive)); }
  void finished(uint64_t id) { orphans_.erase(id); }

 private:
  const unsigned depth_ = fork_depth();
  Recorder recorder_;
  Devices devices_;
  std::unordered_map<uint64_t, KeepAlive> orphans_;
  std::unique_ptr<Worker> worker_;
};

struct CallOptions {
  const char* operation;
  nb::handle timeout;
  bool async;
};

// A request that its call did not finish: it is asynchronous, slow, or has failed.
class Pending {
 public:
  // Posts a request. Returns null if the call is blocking, and has succeeded within its wait limit.
  static std::unique_ptr<Pending> start(const std::shared_ptr<Runtime>& runtime, Channel* channel,
                                        const RequestPtr& request, KeepAlive&& keep_alive,
                                        CallOptions options);
  static std::unique_ptr<Pending> start(const std::shared_ptr<Runtime>& runtime,
                                        const std::shared_ptr<Sequencer>& sequencer,
                                        Sequencer::Run run, KeepAlive&& keep_alive,
                                        CallOptions options, OperationKind kind);
  static std::unique_ptr<Pending> failed(const std::shared_ptr<Runtime>& runtime,
                                         const RequestPtr& request, const char* operation);
  ~Pending();

  const Request& request() const { return *request_; }
  const char* operation() const { return operation_; }
  Time started() const { return started_; }
  uint64_t id() const { return id_; }

  bool done();
  // Null unless it has failed. The buffers are then the caller's again.
  const std::optional<Failure>& failure();
  bool wait(nb::handle timeout);
  // Has the id posted to the mailbox on completion. False if the request has completed already.
  bool watch();
  // Fails the request now. Returns whether that broke its channel.
  bool abandon(const Failure& why);
  // For a call that raises instead of returning. It does nothing unless that is a receive or wait.
  void undo();
  // For a collective: what to do if its call is interrupted before Python has taken charge.
  void on_interruption(std::function<void(const Failure&)> action) {
    on_interruption_ = std::move(action);
  }

 private:
  // Returns null if the call is blocking, and has succeeded.
  static std::unique_ptr<Pending> keep(const std::shared_ptr<Runtime>& runtime,
                                       const RequestPtr& request, KeepAlive& keep_alive,
                                       CallOptions options, Time started, uint64_t record);
  Pending(std::shared_ptr<Runtime> runtime, RequestPtr request, KeepAlive&& keep_alive,
          CallOptions options, Time started, uint64_t record);

  const std::shared_ptr<Runtime> runtime_;
  std::shared_ptr<Channel> channel_;  // At most one of these two is set.
  std::shared_ptr<Sequencer> sequencer_;
  const RequestPtr request_;
  KeepAlive keep_alive_;
  std::function<void(const Failure&)> on_interruption_;
  const char* const operation_;
  const bool async_;
  const Time started_;
  const uint64_t id_;
  uint64_t record_;  // Its number in the page, until its outcome is recorded.
};

// The failure of a request whose call a signal handler has interrupted.
Failure interruption(const Worker& worker, const char* operation);

nb::object to_python(std::unique_ptr<Pending> pending);

}  // namespace ranklink
