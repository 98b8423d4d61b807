#include "binding/pending.h"

#include <tuple>

namespace ranklink {
namespace {

// From this size an asynchronous operation is worth waking the progress thread for. A smaller one
// is picked up by the caller's next wait, or within two milliseconds.
constexpr uint64_t kWorthWaking = 64 << 10;

}  // namespace

Runtime::~Runtime() {
  if (is_inherited()) std::ignore = worker_.release();
}

Worker& Runtime::worker() const {
  if (is_inherited()) [[unlikely]] {
    throw Failure{Code::kStale,
                  "this group belongs to the parent of a forked process; a child must call "
                  "ranklink.init() for a job of its own"};
  }
  return *worker_;
}

int Runtime::peer(nb::handle value, Argument argument) const {
  const int rank = static_cast<int>(argument.integer(value, size_ - 1, "a rank"));
  if (rank == worker().rank()) argument.refuse(value, "a rank other than the caller's own");
  return rank;
}

std::unique_ptr<Pending> Pending::start(const std::shared_ptr<Runtime>& runtime, Channel* channel,
                                        const RequestPtr& request, Pin pin, Manner manner) {
  Worker& worker = runtime->worker();
  const Duration limit = patience(manner.operation, manner.timeout);
  runtime->count_operation();
  Time started = {};
  {
    nb::gil_scoped_release unlocked;
    worker.post(channel, request);
    if (!request->done()) {
      started = Clock::now();
      if (!manner.async) {
        // Python has yet to ask the daemon for a lane that is not connected.
        if (!channel || channel->was_connected()) worker.wait(channel, *request, limit);
      } else if (channel && (request->whole.length >= kWorthWaking ||
                             channel->engine() == Engine::kProgressThread)) {
        channel->hand_over();
      }
    }
  }
  if (!manner.async && request->done() && !request->failure) return nullptr;
  if (started == Time{}) started = Clock::now();
  return std::unique_ptr<Pending>(
      new Pending(runtime, channel, request, std::move(pin), manner, started));
}

Pending::Pending(std::shared_ptr<Runtime> runtime, Channel* channel, RequestPtr request, Pin pin,
                 Manner manner, Time started)
    : runtime_(std::move(runtime)),
      channel_(channel ? channel->shared_from_this() : nullptr),
      request_(std::move(request)),
      pin_(std::move(pin)),
      operation_(manner.operation),
      async_(manner.async),
      started_(started),
      id_(runtime_->worker().next_id()) {}

Pending::~Pending() {
  if (runtime_->is_inherited() || request_->done()) return;
  if (async_) {
    if (request_->watch(runtime_->worker().mailbox(), id_)) runtime_->adopt(id_, std::move(pin_));
    return;
  }
  // A signal handler raised as the blocking call returned, before Python could take charge.
  const std::string rank = std::to_string(runtime_->worker().rank());
  abandon({Code::kStale, "the channel broke when rank " + rank + "'s " + operation_ +
                             " was interrupted half-way"});
}

bool Pending::done() const {
  runtime_->worker();
  return request_->done();
}

bool Pending::wait(nb::handle timeout) {
  Worker& worker = runtime_->worker();
  const Duration limit = patience("wait", timeout);
  if (request_->done()) return true;
  nb::gil_scoped_release unlocked;
  return worker.wait(channel_.get(), *request_, limit);
}

bool Pending::watch() {
  Worker& worker = runtime_->worker();
  if (!request_->watch(worker.mailbox(), id_)) return false;
  nb::gil_scoped_release unlocked;
  worker.hand_over();
  return true;
}

bool Pending::abandon(const Failure& why) {
  Worker& worker = runtime_->worker();
  nb::gil_scoped_release unlocked;
  return worker.abandon(channel_.get(), request_, why);
}

}  // namespace ranklink
