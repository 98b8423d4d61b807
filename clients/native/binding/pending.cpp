#include "binding/pending.h"

#include <tuple>

#include "binding/calls.h"

namespace ranklink {
namespace {

// From this size an asynchronous request wakes the progress thread. A smaller one is picked up by
// the caller's next wait, or within two milliseconds.
constexpr uint64_t kWakeBytes = 64 << 10;

// Up to this size a request starts with the GIL held, since releasing the GIL would cost more.
constexpr uint64_t kKeepGilBytes = 16 << 10;

// A call that involves a device, from its start until it is posted and has assisted.
class DeviceCall {
 public:
  DeviceCall(Runtime& runtime, Request& request, const KeepAlive& buffers, bool concerns_regions,
             bool may_assist)
      : runtime_(runtime), call_(runtime.devices().begin_call(buffers, concerns_regions)) {
    // A wait touches no memory, and only assists the puts that it waits for.
    if (request.op != Op::kWait) request.after = call_.after;
    if (may_assist && call_.idle_device && request.size() <= kMaxAssistedBytes) {
      assistance_.emplace(runtime.worker().copier());
    }
  }

  void assist(Activity& own, Request& request, std::optional<GilRelease>& released) {
    if (!assistance_) return;
    runtime_.devices().assist(*assistance_, call_.idle_device, runtime_.worker(), own, request,
                              released);
    assistance_.reset();
  }

 private:
  Runtime& runtime_;
  const Devices::Call call_;
  std::optional<Copier::Assistance> assistance_;
};

// The peer may be waiting for this rank, and a receive sends nothing that would tell it.
void report_device_failure(Worker& worker, Channel* channel, const Request& request) {
  if (!request.after || !request.after->done() || !request.after->failure()) return;
  const Failure& why = *request.after->failure();
  channel ? channel->close(why) : worker.close_default_channels(why);
}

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

std::unique_ptr<Pending> Pending::start(const std::shared_ptr<Runtime>& runtime, Channel* channel,
                                        const RequestPtr& request, KeepAlive&& keep_alive,
                                        CallOptions options) {
  Worker& worker = runtime->worker();
  const Duration limit = wait_limit(options.operation, options.timeout);
  std::optional<DeviceCall> on_device;
  const bool concerns_regions = request->slot != kNoSlot;
  if (runtime->devices().concern(keep_alive, concerns_regions)) [[unlikely]] {
    on_device.emplace(
        *runtime, *request, keep_alive, concerns_regions,
        !options.async && channel && channel->was_connected() && !channel->is_threaded());
  }
  const uint64_t record =
      runtime->recorder().begin(static_cast<OperationKind>(request->op), *request);
  std::optional<GilRelease> released;
  if (request->size() > kKeepGilBytes || on_device) released.emplace();
  if (on_device) report_device_failure(worker, channel, *request);
  // The peer may see the Offer, and check this flag, before the polling starts.
  if (released && !options.async && request->op == Op::kSend) worker.show_polling(true);
  worker.post(channel, request);
  const Time started = request->done() ? Time{} : Clock::now();
  if (on_device && channel) on_device->assist(*channel, *request, released);
  // Python has yet to ask the daemon for a default channel that is not connected.
  const bool waits = !options.async && !request->done() && (!channel || channel->was_connected());
  if (waits && !(channel && worker.poll_briefly(*channel, *request, started))) {
    if (!released) released.emplace();
    worker.wait(channel, *request, limit);
    runtime->recorder().add_wait(started);
  } else if (options.async && channel && !request->done() &&
             (request->size() >= kWakeBytes || channel->is_threaded() || on_device)) {
    channel->hand_over();
  }
  worker.show_polling(false);
  released.reset();
  auto pending = keep(runtime, request, keep_alive, options, started, record);
  if (pending && channel) pending->channel_ = channel->shared_from_this();
  return pending;
}

std::unique_ptr<Pending> Pending::start(const std::shared_ptr<Runtime>& runtime,
                                        const std::shared_ptr<Sequencer>& sequencer,
                                        Sequencer::Run run, KeepAlive&& keep_alive,
                                        CallOptions options, OperationKind kind) {
  Worker& worker = runtime->worker();
  const Duration limit = wait_limit(options.operation, options.timeout);
  const RequestPtr request = run.request;
  std::optional<DeviceCall> on_device;
  // A plan may have a barrier in it.
  const bool concerns_regions = kind == OperationKind::kBarrier || kind == OperationKind::kPlan;
  if (runtime->devices().concern(keep_alive, concerns_regions)) [[unlikely]] {
    on_device.emplace(*runtime, *request, keep_alive, concerns_regions, !options.async);
  }
  const uint64_t record = runtime->recorder().begin(kind, *request);
  const Time started = run.started = Clock::now();
  std::optional<GilRelease> released;
  if (run.recording || request->size() > kKeepGilBytes || on_device) released.emplace();
  if (released && !options.async) worker.show_polling(true);
  sequencer->post(std::move(run));
  if (on_device) on_device->assist(*sequencer, *request, released);
  if (!request->done() && (options.async || !worker.poll_briefly(*sequencer, *request, started))) {
    if (!released) released.emplace();
    if (options.async) {
      sequencer->hand_over();
      worker.hand_over();
    } else {
      worker.wait(sequencer.get(), *request, limit);
      runtime->recorder().add_wait(started);
    }
  }
  worker.show_polling(false);
  released.reset();
  auto pending = keep(runtime, request, keep_alive, options, started, record);
  if (pending) pending->sequencer_ = sequencer;
  return pending;
}

std::unique_ptr<Pending> Pending::failed(const std::shared_ptr<Runtime>& runtime,
                                         const RequestPtr& request, const char* operation) {
  KeepAlive none;
  return keep(runtime, request, none, {operation}, {}, 0);
}

std::unique_ptr<Pending> Pending::keep(const std::shared_ptr<Runtime>& runtime,
                                       const RequestPtr& request, KeepAlive& keep_alive,
                                       CallOptions options, Time started, uint64_t record) {
  if (!options.async && request->done() && !request->failure) {
    runtime->recorder().end(record, true);
    return nullptr;
  }
  return std::unique_ptr<Pending>(new Pending(runtime, request, std::move(keep_alive), options,
                                              started == Time{} ? Clock::now() : started, record));
}

Pending::Pending(std::shared_ptr<Runtime> runtime, RequestPtr request, KeepAlive&& keep_alive,
                 CallOptions options, Time started, uint64_t record)
    : runtime_(std::move(runtime)),
      request_(std::move(request)),
      keep_alive_(std::move(keep_alive)),
      operation_(options.operation),
      async_(options.async),
      started_(started),
      id_(runtime_->worker().next_id()),
      record_(record) {}

Pending::~Pending() {
  if (runtime_->is_inherited() || done()) return;
  if (async_) {
    if (request_->watch(runtime_->worker().mailbox(), id_))
      runtime_->adopt(id_, std::move(keep_alive_));
    return;
  }
  // A signal handler raised as the blocking call returned, before Python could take charge.
  const Failure why = interruption(runtime_->worker(), operation_);
  if (on_interruption_) on_interruption_(why);
  abandon(why);
}

bool Pending::done() {
  Recorder& recorder = runtime_->recorder();
  if (!request_->done()) return false;
  if (record_) recorder.end(std::exchange(record_, 0), !request_->failure);
  return true;
}

const std::optional<Failure>& Pending::failure() {
  static const std::optional<Failure> none;
  if (!done()) return none;
  if (request_->failure && !keep_alive_.on_device.empty()) {
    const GilRelease released;
    Devices::await_copies(keep_alive_.on_device);
  }
  return request_->failure;
}

bool Pending::wait(nb::handle timeout) {
  Worker& worker = runtime_->worker();
  const Duration limit = wait_limit("wait", timeout);
  if (request_->done()) return true;
  const GilRelease released;
  const Time since = Clock::now();
  const bool is_done = worker.wait(
      sequencer_ ? static_cast<Activity*>(sequencer_.get()) : channel_.get(), *request_, limit);
  runtime_->recorder().add_wait(since);
  return is_done;
}

bool Pending::watch() {
  Worker& worker = runtime_->worker();
  if (!request_->watch(worker.mailbox(), id_)) return false;
  const GilRelease released;
  if (sequencer_) sequencer_->hand_over();
  worker.hand_over();
  return true;
}

bool Pending::abandon(const Failure& why) {
  Worker& worker = runtime_->worker();
  const GilRelease released;
  const bool breaks =
      sequencer_ ? !request_->done() : worker.abandon(channel_.get(), request_, why);
  if (sequencer_ && breaks) sequencer_->abort(why);
  Devices::await_copies(keep_alive_.on_device);
  return breaks;
}

void Pending::undo() {
  if (runtime_->is_inherited() || (request_->op != Op::kRecv && request_->op != Op::kWait)) return;
  Worker& worker = runtime_->worker();
  const GilRelease released;
  worker.undo(channel_.get(), request_, interruption(worker, operation_));
  Devices::await_copies(keep_alive_.on_device);
}

Failure interruption(const Worker& worker, const char* operation) {
  return {Code::kStale, "the channel broke when rank " + std::to_string(worker.rank()) + "'s " +
                            operation + " was interrupted half-way"};
}

nb::object to_python(std::unique_ptr<Pending> pending) {
  if (!pending) return nb::none();
  return nb::cast(pending.release(), nb::rv_policy::take_ownership);
}

}  // namespace ranklink
