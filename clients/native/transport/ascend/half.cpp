#include "transport/ascend/half.h"

#include <thread>

#include "base/process.h"

namespace ranklink::ascend {
namespace {

constexpr Duration kExitPatience = 5s;

struct StoppingThreads {
  std::mutex mutex;
  std::condition_variable changed;
  int count = 0;

  void add(int more) {
    std::lock_guard lock(mutex);
    count += more;
    changed.notify_all();
  }
};

}  // namespace

bool Half::ensure_thread() {
  if (is_stopping_ || is_running_) return !is_stopping_;
  try {
    std::thread([self = shared_from_this()]() mutable {
      self->run();
      self.reset();
      per_process<StoppingThreads>().add(-1);
    }).detach();
    return is_running_ = true;
  } catch (const std::system_error& error) {
    paths_->note_staging(std::string("cannot start a thread: ") + error.what());
    return false;
  }
}

void Half::request_stop() {
  if (is_stopping_.exchange(true) || !is_running_) return;
  per_process<StoppingThreads>().add(1);
  wakeup_.signal();
}

void Half::run() {
  become_background_thread("ranklink-npu");
  try {
    serve();
  } catch (const std::bad_alloc&) {
    paths_->move_to(paths_->count(), "the rank is out of memory");
  }
  {
    std::lock_guard lock(mutex_);
    request_stop();
  }
  clean_up();
  staging_ = nullptr;
  control_.close();
  is_running_ = false;
}

void await_closed_channels() {
  auto& threads = per_process<StoppingThreads>();
  std::unique_lock lock(threads.mutex);
  threads.changed.wait_for(lock, kExitPatience, [&] { return threads.count == 0; });
}

}  // namespace ranklink::ascend
