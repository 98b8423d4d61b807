// One direction of a channel's end: a thread for HIXL's calls, which starts on first use.
#pragma once

#include <condition_variable>
#include <mutex>

#include "transport/ascend/control.h"
#include "transport/ascend/paths.h"

namespace ranklink::ascend {

class Half : public std::enable_shared_from_this<Half> {
 public:
  Half(std::shared_ptr<Paths> paths, Fd socket)
      : paths_(std::move(paths)), control_(std::move(socket)) {}
  virtual ~Half() = default;

  bool is_running() const { return is_running_; }

 protected:
  using Kind = ControlMessage::Kind;

  // These two need the lock. The first returns whether the thread will take more work.
  bool ensure_thread();
  void request_stop();

  // Returns once it is to stop, or the control connection has closed.
  virtual void serve() = 0;
  // Follows serve(), and frees all that it has made.
  virtual void clean_up() = 0;

  const std::shared_ptr<Paths> paths_;
  EventFd wakeup_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> is_stopping_ = false;
  // Only the thread uses these.
  Control control_;
  BlockPtr staging_;

 private:
  void run();

  std::atomic<bool> is_running_ = false;
};

}  // namespace ranklink::ascend
