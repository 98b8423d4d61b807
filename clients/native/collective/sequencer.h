// Runs one group's collectives, one after another, on whichever thread is polling.
//
// It never fails a collective by itself. It stops, and posts its id to the mailbox. Python then
// works out which rank is at fault, and calls abort().
#pragma once

#include <mutex>

#include "collective/device_steps.h"
#include "collective/group_segment.h"
#include "collective/pass_mirror.h"
#include "collective/program.h"
#include "progress/activity.h"
#include "progress/worker.h"

namespace ranklink {

class Sequencer final : public Activity,
                        public DeviceUser,
                        public std::enable_shared_from_this<Sequencer> {
 public:
  // One call: a collective, or all of a recording.
  struct Run {
    RequestPtr request;
    Task task;
    std::shared_ptr<const Recording> recording;
    Time started;
    Time deadline = Time::max();
    bool has_caller = true;  // If false, the call is asynchronous, and `deadline` applies.
  };
  // With neither a failure nor a signature, the deadline has passed.
  struct StopReason {
    int peer = kAnySource;
    std::optional<Failure> failure;
    std::optional<Signature> theirs;
  };
  // The collective that is running.
  struct Status {
    uint64_t number;
    Signature signature;
    Time started;
    std::vector<int> awaited;
    std::optional<StopReason> stop_reason;
    bool awaits_stream;
  };

  // The group's messages use `context`, which is even, and its collectives the next one.
  Sequencer(Worker& worker, std::vector<int> ranks, int rank, uint64_t context);

  uint64_t id() const { return id_; }
  const std::vector<int>& ranks() const { return ranks_; }
  int rank() const { return rank_; }
  uint64_t context() const { return context_; }

  void post(Run run);
  // Whether an asynchronous call is unfinished.
  bool is_busy();
  bool uses_segment();
  Status status();
  // A member has gone, so a collective that has not started can never end.
  void fail_unstarted(const Failure& why);
  // Fails the running collective and all later ones, here and at every other member.
  void abort(const Failure& why);
  // Aborts, and ends the group's messages too. This rank's waiting receives fail with
  // `own`. Call it only once.
  void close(const Failure& own, const Seal& seal);

  bool drive(Time now) override;
  bool assist(Time now) override;
  bool awaits_other_cores() const override;
  void hand_over() override;
  NextPoll poll_in_background(Time now) override;

  Copier& copier() override { return worker_.copier(); }
  void resume() override;

 private:
  struct Posted {
    RequestPtr request;
    Channel* channel;
    size_t task;
  };
  struct Position {
    size_t task = 0;
    size_t pass = 0;
    uint64_t repeat = 0;
    size_t step = 0;
    bool has_begun = false;
    bool is_in_segment = false;
    bool has_awaited_stream = false;
    bool has_begun_pass = false;  // Only for a task on a device.
  };

  std::weak_ptr<DeviceWaiter> as_waiter() override { return weak_from_this(); }
  bool advance();
  bool run_task(const Task& task);
  bool begin(const Task& task);
  std::optional<bool> run_in_segment(const Task& task);
  bool run_pass(const Task& task, const Pass& pass);
  bool is_stream_ready();
  bool run_device_pass(const Task& task, const Pass& pass);
  bool suits_mirror(const PassMirror& mirror, const Pass& pass);
  Buffer locate(const Task& task, const Pass& pass, AreaOffset where, uint64_t size) const;
  void start(const Task& task, const Pass& pass, const Step& step);
  void compute(const Task& task, const Pass& pass, const Step& step);
  void collect(std::vector<Posted>& posted);
  bool have_completed(std::vector<Posted>& posted) {
    if (!posted.empty()) collect(posted);
    return posted.empty() && !stop_reason_;
  }
  void arm_segment();
  void check_stall(Time now);
  void stop(StopReason stop_reason);
  void close_context(uint64_t context, const Seal& seal);
  void cancel_steps(const Failure& why);

  Worker& worker_;
  const uint64_t id_;
  const std::vector<int> ranks_;
  const int rank_;
  const uint64_t context_;
  std::atomic<Time> caller_seen_ = {};

  std::mutex mutex_;
  pool::Deque<Run> runs_;
  size_t runs_without_caller_ = 0;
  // It saves each step the worker's lock, and keeps the channels of posted steps alive.
  std::map<int, std::shared_ptr<Channel>> default_channels_;
  Position at_;
  uint64_t number_ = 0;
  Signature signature_;
  // This rank's, less those that a message of this collective has lacked.
  uint8_t common_flags_ = 0;
  bool takes_shortcuts_ = false;
  std::vector<Posted> sends_;
  std::vector<Posted> receives_;
  std::vector<Posted> in_background_;
  std::vector<std::byte> own_scratch_;
  Buffer scratch_ = {};
  std::optional<PassMirror> mirror_;
  DeviceSteps device_steps_{*this};
  GroupSegment segment_{worker_, ranks_, rank_, context_};
  Time moved_in_background_at_;
  bool has_moved_ = false;
  bool is_polled_ = false;

  uint64_t watched_number_ = 0;
  Time watched_since_;
  uint64_t probed_number_ = 0;
  std::optional<StopReason> stop_reason_;
  std::optional<Failure> member_lost_;
  std::optional<Failure> failure_;
};

}  // namespace ranklink
