#include "progress/channel.h"

#include <thread>

#include "progress/worker.h"

namespace ranklink {
namespace {

// The progress thread keeps polling for this long after the last byte, since a peer's next put
// tends to follow at once.
constexpr Duration kLinger = 100us;
// More polls than it takes to empty the largest socket buffer. This stops a peer that keeps
// writing.
constexpr int kMaxFinalPolls = 1 << 16;
constexpr Duration kNicPoll = 50us;

}  // namespace

void Channel::Lock::lock() {
  if (mutex_.try_lock()) return;
  queueing_.fetch_add(1, std::memory_order_relaxed);
  mutex_.lock();
  queueing_.fetch_sub(1, std::memory_order_relaxed);
}

Channel::Channel(Worker& worker, int peer, Engine engine, std::shared_ptr<Matcher> shared)
    : worker_(worker),
      id_(worker.next_id()),
      peer_(peer),
      engine_(engine),
      protocol_(worker.rank(), peer, shared ? shared : std::make_shared<Matcher>(),
                /*is_default=*/shared != nullptr, this) {}

template <class Step>
bool Channel::catching(Step step) {
  try {
    if constexpr (std::is_void_v<decltype(step())>) {
      step();
    } else {
      return step();
    }
  } catch (const Protocol::PeerClosed& closed) {
    protocol_.fail(closed.why);
    drop_transport();
  } catch (const Failure& why) {
    if (why.code == Code::kHangup || why.code == Code::kCut || protocol_.failure()) {
      if (!protocol_.failure()) worker_.mailbox().post({id_});
      protocol_.fail(why);
      drop_transport();
    } else {
      abort(why);
    }
  } catch (const std::bad_alloc&) {
    abort({Code::kUnavailable, "rank " + std::to_string(worker_.rank()) + " is out of memory"});
  }
  return true;
}

bool Channel::progress() {
  return catching([&] {
    const bool received = protocol_.receive();
    const bool moved = protocol_.transmit() || received;
    if (moved) worker_.record_transfer(peer_);
    return moved;
  });
}

void Channel::connect(std::unique_ptr<Transport> transport) {
  std::lock_guard lock(lock_);
  transport_ = std::move(transport);
  was_connected_ = true;
  worker_.add(shared_from_this());
  protocol_.connect(*transport_);
  catching([&] { return protocol_.transmit(); });
  start_polling();
  worker_.wake();
}

void Channel::reconnect(std::unique_ptr<Transport> successor) {
  std::lock_guard lock(lock_);
  // The peer may have closed, knowing that its last bytes had reached the old connection.
  read_remains();
  if (!healing() || !successor->healing()) return;
  watch(0);
  healing()->take_connection(*successor->healing());
  progress();
  worker_.wake();
}

bool Channel::is_disconnected() {
  std::lock_guard lock(lock_);
  return healing() && healing()->is_disconnected();
}

void Channel::stop_healing() {
  std::lock_guard lock(lock_);
  if (!healing()) return;
  healing()->stop();
  start_polling();
}

// Starts the requests that can start at once, and makes sure that a thread will poll for the rest.
void Channel::start_work() {
  if (engine_ == Engine::kCaller || !transport_) catching([&] { return protocol_.transmit(); });
  if (engine_ != Engine::kCaller || protocol_.has_backlog()) start_polling();
  if (!is_polled_ && transport_ && !transport_->is_armed()) start_polling();
}

void Channel::post(const RequestPtr& request) {
  std::lock_guard lock(lock_);
  protocol_.post(request);
  start_work();
}

void Channel::queue(const RequestPtr& request) {
  std::lock_guard lock(lock_);
  protocol_.post(request);
}

void Channel::deliver(const RequestPtr& receive, Message& message) {
  std::lock_guard lock(lock_);
  catching([&] { protocol_.receiver().deliver(receive, message); });
  start_work();
}

bool Channel::abandon(const RequestPtr& request, const Failure& why) {
  std::unique_lock lock(lock_);
  if (request->done() || protocol_.withdraw(request, why)) {
    start_work();
    return false;
  }
  const bool breaks = request->op != Op::kRecv;
  if (breaks && !protocol_.receiver().can_break_group(request->context)) {
    abort(why);
    return true;
  }
  if (breaks) protocol_.receiver().break_group(request->context, why);
  try_cancel(request, why);
  start_work();
  lock.unlock();
  reclaim(request, why, Clock::now() + nic_timeout(breaks ? 0 : request->size()));
  return breaks;
}

void Channel::cancel(const RequestPtr& request, const Failure& why) {
  std::lock_guard lock(lock_);
  try_cancel(request, why);
  start_work();
}

// Returns whether the buffer is free.
bool Channel::try_cancel(const RequestPtr& request, const Failure& why) {
  if (!request->done() && !protocol_.withdraw(request, why)) {
    catching([&] {
      if (request->op == Op::kRecv) return protocol_.receiver().cancel(request, why);
      protocol_.sender().cancel(request, why);
      return true;
    });
  }
  return request->op == Op::kRecv ? request->done()
                                  : !protocol_.local_memory().is_exposed(*request);
}

void Channel::reclaim(const RequestPtr& request, const Failure& why, Time deadline) {
  for (;; std::this_thread::sleep_for(kNicPoll)) {
    std::lock_guard lock(lock_);
    if (try_cancel(request, why)) return start_work();
    if (Clock::now() >= deadline) {
      const bool can_spare = request->op == Op::kSend && protocol_.peer_handles_seals();
      return can_spare ? protocol_.local_memory().revoke(*request) : abort(why);
    }
    start_polling();
    progress();
  }
}

void Channel::give_back(const Request& request) {
  std::lock_guard lock(lock_);
  catching([&] { protocol_.give_back(request); });
  start_work();
}

void Channel::close_context(uint64_t context, const Seal& seal) {
  std::lock_guard lock(lock_);
  protocol_.receiver().close_context(context, seal);
  start_work();
}

bool Channel::with_direct(const std::function<void(DirectAccess&)>& use) {
  std::lock_guard lock(lock_);
  if (!transport_ || !transport_->direct()) return false;
  catching([&] { use(*transport_->direct()); });
  // That may have taken a wake-up out of the transport.
  if (transport_ && !transport_->is_armed()) start_polling();
  return true;
}

bool Channel::has_written_all() {
  std::lock_guard lock(lock_);
  return !protocol_.has_backlog();
}

void Channel::catch_up() {
  std::lock_guard lock(lock_);
  start_polling();
  read_until_idle();
}

void Channel::grant(uint64_t token, const Region& region) {
  std::lock_guard lock(lock_);
  protocol_.local_memory().grant(token, region);
}

bool Channel::revoke(uint64_t token) {
  std::lock_guard lock(lock_);
  bool revoked = false;
  catching([&] { return revoked = protocol_.local_memory().revoke(token); });
  start_work();
  return revoked && !protocol_.is_uploading(token);
}

std::string Channel::expose(uint64_t token) {
  std::lock_guard lock(lock_);
  return protocol_.local_memory().expose(token);
}

void Channel::learn(uint64_t token, std::string_view keys) {
  std::lock_guard lock(lock_);
  protocol_.remote_memory().learn(token, keys);
}

void Channel::end(const Failure& why) {
  if (protocol_.failure()) return;
  protocol_.fail(why);
  if (!transport_) return;
  protocol_.send_close();
  catching([&] { return protocol_.transmit(); });
  start_polling();
}

void Channel::abort(const Failure& why) {
  end(why);
  protocol_.discard_received();
}

void Channel::close(const Failure& why) {
  std::lock_guard lock(lock_);
  abort(why);
}

void Channel::close_after_reading(const Failure& why) {
  std::lock_guard lock(lock_);
  protocol_.drain();
  read_remains();
  end(why);
  if (healing()) healing()->stop();
}

void Channel::read_remains() {
  read_events();
  read_until_idle();
}

void Channel::read_until_idle() {
  for (int polls = 0, idle = 0; polls < kMaxFinalPolls && idle < 2 && !protocol_.failure();
       ++polls) {
    idle = progress() ? 0 : idle + 1;
  }
}

std::optional<Failure> Channel::failure() {
  std::lock_guard lock(lock_);
  return protocol_.failure();
}

bool Channel::is_sending() {
  std::lock_guard lock(lock_);
  return !protocol_.failure() && protocol_.is_sending();
}

Silence Channel::silence() {
  std::lock_guard lock(lock_);
  return transport_ ? transport_->silence() : Silence{};
}

bool Channel::is_released() {
  std::lock_guard lock(lock_);
  progress();
  return !transport_;
}

bool Channel::release(bool impatient) {
  std::lock_guard lock(lock_);
  progress();
  catching([&] {
    if (!transport_ || (transport_->direct() && !transport_->direct()->revoke_all())) return false;
    if (impatient || (!protocol_.is_writing() && transport_->delivered())) drop_transport();
    return true;
  });
  return !transport_ && !protocol_.is_uploading(kEveryRegion);
}

bool Channel::fence() {
  std::lock_guard lock(lock_);
  return !transport_ || !transport_->direct() || transport_->direct()->fence();
}

void Channel::disconnect() {
  std::lock_guard lock(lock_);
  protocol_.fail(group_is_closed());
  drop_transport();
}

void Channel::drop_transport() {
  if (!transport_) return;
  watch(0);
  protocol_.disconnect();
  transport_.reset();
  is_polled_ = false;
  worker_.remove(*this);
}

void Channel::watch(uint32_t events) {
  if (events != watched_) worker_.poller().watch(transport_->fd(), watched_, events, id_);
  watched_ = events;
}

void Channel::start_polling() {
  if (is_polled_ || !transport_) return;
  is_polled_ = true;
  worker_.add_polled(shared_from_this());
  catching([&] { watch(transport_->start_polling()); });
}

// False if there is work that no event would signal.
bool Channel::try_arm() {
  if (!is_polled_) return true;
  if (protocol_.is_copying()) return false;
  // Unread bytes would wake the thread again and again, as would a failed connection. resume() and
  // reconnect() end those waits instead.
  const bool is_stalled = (protocol_.awaits_upload() && !protocol_.awaits_transport()) ||
                          (healing() && healing()->is_disconnected());
  const uint32_t events = is_stalled ? 0 : transport_->stop_polling(protocol_.awaits_transport());
  if (events == 0 && !is_stalled) return false;
  watch(events);
  is_polled_ = false;
  worker_.remove_polled(*this);
  return true;
}

bool Channel::drive(Time now) {
  caller_seen_.store(now, std::memory_order_relaxed);
  std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return false;
  active_at_ = now;
  start_polling();
  return progress();
}

bool Channel::poll_or_arm(Time now, Duration idle_limit) {
  if (!is_polled_) return false;
  if (progress()) {
    active_at_ = Clock::now();
    return true;
  }
  if (now - active_at_ > idle_limit) catching([&] { return try_arm(); });
  return false;
}

bool Channel::assist(Time now) {
  if (is_threaded()) return false;
  caller_seen_.store(now, std::memory_order_relaxed);
  std::unique_lock lock(lock_, std::try_to_lock);
  return lock && poll_or_arm(now, kCallerGrace);
}

void Channel::hand_over() {
  caller_seen_.store({}, std::memory_order_relaxed);
  std::lock_guard lock(lock_);
  if (!is_polled_) return;
  // A queued request may be able to start now, and only a poll finds that out.
  if (engine_ != Engine::kCaller || progress() || !catching([&] { return try_arm(); }))
    worker_.wake();
}

void Channel::read_events() {
  start_polling();
  if (!transport_) return;
  catching([&] { transport_->on_event(); });
}

void Channel::on_event() {
  std::lock_guard lock(lock_);
  read_events();
  if (progress()) active_at_ = Clock::now();
}

Copier& Channel::copier() { return worker_.copier(); }

void Channel::resume() {
  std::lock_guard lock(lock_);
  catching([&] { protocol_.resume(); });
  start_polling();
  if (progress()) active_at_ = Clock::now();
}

bool Channel::may_reach_devices() {
  std::lock_guard lock(lock_);
  return !was_connected() || protocol_.nic_reaches_devices();
}

NextPoll Channel::poll_in_background(Time now) {
  if (now - caller_seen_.load(std::memory_order_relaxed) < kCallerGrace) {
    return NextPoll::kSoon;
  }
  std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return NextPoll::kAfterYield;
  if (poll_or_arm(now, kLinger)) return NextPoll::kAtOnce;
  return is_polled_ ? NextPoll::kAfterYield : NextPoll::kNever;
}

}  // namespace ranklink
