// Brings lost paths back, one at a time, with new queue pairs.
//
// One end leads. It proposes its new queue pairs, the other answers with its own, and the leader
// probes them. If that works it takes the path back, and its next header has the other do the same.
#pragma once

#include <atomic>
#include <functional>

#include "transport/verbs/one_sided.h"

namespace ranklink {

class Recovery {
 public:
  // `send` queues a control packet for the peer's on_message().
  Recovery(const std::vector<OneSided::Rail>& rails, bool is_leader, std::shared_ptr<Waker> waker,
           std::function<void(std::string_view)> send);

  void on_lost(size_t index);
  void on_message(std::string_view message);
  // When on_time() must next be called.
  Time due(uint32_t lost) const;
  void on_time(uint32_t lost);
  bool is_busy() const { return step_ != Step::kIdle || !message_.empty(); }
  // Returns whether the trial has passed, which only the leader learns.
  bool advance(uint32_t lost);

  // The connected path that may come back, which the caller polls. Null if there is none.
  std::shared_ptr<Path> trial() const { return step_ == Step::kTrying ? path_ : nullptr; }
  size_t trial_index() const { return index_; }
  std::shared_ptr<Path> take_trial();

 private:
  enum class Step { kIdle, kMaking, kProposed, kConnecting, kTrying };
  struct BackOff {
    Duration pause = {};
    Time retry_at = {};
    Time returned_at = {};
  };
  // Making and connecting queue pairs can take seconds, so a thread does it.
  struct Task {
    std::shared_ptr<Path> path;  // Null if it has failed.
    std::atomic<bool> is_done = false;
  };

  void start(Step step, std::function<std::shared_ptr<Path>()> work);
  void read_message(uint32_t lost);
  void on_task_done();
  void tell_peer();
  void back_off(size_t index);
  void give_up();

  const std::vector<OneSided::Rail>& rails_;
  const bool is_leader_;
  const std::shared_ptr<Waker> waker_;
  const std::function<void(std::string_view)> send_;
  std::vector<BackOff> back_offs_;
  std::string message_;

  Step step_ = Step::kIdle;
  size_t index_ = 0;
  std::shared_ptr<Task> task_;
  std::shared_ptr<Path> path_;
  Time deadline_ = {};
};

}  // namespace ranklink
