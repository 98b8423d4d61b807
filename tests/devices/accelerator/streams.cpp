#include "streams.h"

#include <c10/util/Exception.h>
#include <pthread.h>

#include <csignal>
#include <cstring>
#include <set>
#include <thread>
#include <utility>

#include "memory.h"

namespace sim {

std::array<std::atomic<int64_t>, kCounters> counters;
int device_count = 0;
thread_local int current_device = 0;

namespace {

using namespace std::chrono_literals;

constexpr auto kIdleThreadEnds = 200ms;
// An engine makes up for this much oversleeping, or a row of copies would miss its rate.
constexpr auto kOversleep = 300us;
// The end of a throttled copy lands only when its time is up.
constexpr size_t kLastBytes = 4096;

struct Device {
  std::array<Stream, kStreams> streams;
  std::atomic<unsigned> handed_out = 0;
  std::atomic<bool> is_broken = false;
  std::string error;
  std::array<Clock::time_point, kDirections> engine_free;
};

struct CopyFailure {
  int64_t after = -1;
  bool is_sticky = false;
};

struct State {
  std::mutex mutex;
  std::array<Device, kMostDevices> devices;
  Clock::duration lag{};
  std::array<double, kDirections> rates{};
  std::array<CopyFailure, kDirections> failures;
  std::set<int64_t> holds;
  int64_t last_hold = 0;
  std::condition_variable released;
};

// Never destroyed, since streams may still run at exit.
State& state = *new State;
thread_local std::array<int, kMostDevices> current_streams;

bool is_broken(int device) { return state.devices[device].is_broken; }

void check(int device) {
  if (is_broken(device)) raise(state.devices[device].error);
}

Clock::duration duration_of(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

void start_without_signals(Task body) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(std::move(body)).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void queue_unless_broken(Task task) {
  if (!is_broken(current_device)) Stream::current(current_device).queue(std::move(task));
}

}  // namespace

void raise(const std::string& message) {
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, 1,
                              "simulated device error: " + message);
}

bool Event::has_passed() const { return !stream || stream->finished_ >= position; }

bool Event::query() const {
  bool passed = has_passed();
  if (stream) check(stream->device_);
  return passed;
}

void Event::synchronize() const {
  if (query()) return;
  std::unique_lock lock(state.mutex);
  stream->advanced_.wait(lock, [&] { return query(); });
}

Stream& Stream::at(int device, int64_t id) {
  [[maybe_unused]] static bool numbered = [] {
    for (int index = 0; index < kMostDevices * kStreams; ++index) {
      Stream& stream = state.devices[index / kStreams].streams[index % kStreams];
      stream.device_ = index / kStreams;
      stream.id_ = index % kStreams;
    }
    return true;
  }();
  if (device < 0 || device >= device_count) raise("invalid device ordinal");
  if (id < 0 || id >= kStreams) raise("invalid stream");
  return state.devices[device].streams[id];
}

Stream& Stream::current(int device) { return at(device, current_streams[at(device, 0).device_]); }

Stream& Stream::from_pool(int device) {
  return at(device, 1 + state.devices[at(device, 0).device_].handed_out++ % (kStreams - 1));
}

void Stream::make_current() { current_streams[device_] = id_; }

void Stream::queue(Task task) {
  check(device_);
  std::unique_lock lock(state.mutex);
  tasks_.push_back({std::move(task), ++issued_, Clock::now() + state.lag});
  bool had_thread = std::exchange(has_thread_, true);
  lock.unlock();
  if (had_thread) {
    may_start_.notify_one();
  } else {
    start_without_signals([this] { serve(); });
  }
}

void Stream::run(const Task& task) {
  check(device_);
  std::unique_lock lock(state.mutex);
  Event before{this, issued_++};
  advanced_.wait(lock, [&] { return before.query(); });
  lock.unlock();
  try {
    task();
  } catch (...) {
    finish(lock);
    throw;
  }
  finish(lock);
}

Event Stream::record() {
  check(device_);
  std::lock_guard lock(state.mutex);
  return {this, issued_};
}

void Stream::wait_for(Event event) {
  check(device_);
  if (event.stream != this && !event.query()) queue([event] { event.synchronize(); });
}

void Stream::finish(std::unique_lock<std::mutex>& lock) {
  lock.lock();
  ++finished_;
  bool has_more = !tasks_.empty();
  lock.unlock();
  advanced_.notify_all();
  if (has_more) may_start_.notify_one();
}

void Stream::serve() {
  pthread_setname_np(pthread_self(), "sim-stream");
  auto is_due = [&] {
    return !tasks_.empty() && (tasks_.front().position == finished_ + 1 || is_broken(device_));
  };
  for (;;) {
    std::unique_lock lock(state.mutex);
    while (!may_start_.wait_for(lock, kIdleThreadEnds, is_due)) {
      if (!tasks_.empty()) continue;
      has_thread_ = false;
      return;
    }
    Queued next = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::this_thread::sleep_until(next.start);
    try {
      if (!is_broken(device_)) next.task();
    } catch (const c10::Error& error) {
      break_device(device_, error.msg());
    } catch (const std::exception& error) {
      break_device(device_, error.what());
    }
    // Whoever waits for this task may then count the pinned memory that it held.
    next.task = nullptr;
    finish(lock);
  }
}

void synchronize_device(int device) {
  ++counters[kDeviceSynchronizations];
  std::array<Event, kStreams> ends;
  for (int id = 0; id < kStreams; ++id) ends[id] = Stream::at(device, id).record();
  for (const Event& end : ends) end.synchronize();
}

void break_device(int index, const std::string& reason) {
  std::lock_guard lock(state.mutex);
  Device& device = state.devices[index];
  if (device.is_broken) return;
  device.error = reason;
  device.is_broken = true;
  for (Stream& stream : device.streams) stream.advanced_.notify_all();
}

Transfer::Transfer(Stream& stream, Direction direction, size_t size)
    : device_(stream.device()), direction_(direction), size_(size) {
  std::lock_guard lock(state.mutex);
  CopyFailure& failure = state.failures[direction];
  if (failure.after >= 0 && failure.after-- == 0) {
    if (!failure.is_sticky) raise("a copy failed");
    breaks_device_ = true;
  }
  ++stream.copies;
  counters[kBytesToDevice + int{direction}] += size;
}

Clock::time_point Transfer::occupy_engine() const {
  if (breaks_device_) {
    break_device(device_, "a copy failed");
    check(device_);
  }
  std::unique_lock lock(state.mutex);
  double rate = state.rates[direction_];
  if (rate == 0) return {};
  Clock::time_point& free = state.devices[device_].engine_free[direction_];
  auto start = std::max({free, issued_, Clock::now() - kOversleep});
  auto end = free = start + duration_of(size_ / rate);
  lock.unlock();
  std::this_thread::sleep_until(start);
  return end;
}

void Transfer::move(void* to, const void* from) const {
  auto end = occupy_engine();
  size_t early = size_ - std::min(size_, kLastBytes);
  std::memmove(to, from, early);
  std::this_thread::sleep_until(end);
  std::memmove(static_cast<char*>(to) + early, static_cast<const char*>(from) + early,
               size_ - early);
}

void Transfer::move(const Task& copy) const {
  std::this_thread::sleep_until(occupy_engine());
  copy();
}

// The controls, which __init__.py describes.
extern "C" {

void sim_set_device_count(int count) { device_count = std::min(count, kMostDevices); }

int sim_device_count() { return device_count; }

void sim_delay(double seconds) {
  queue_unless_broken([seconds] { std::this_thread::sleep_for(duration_of(seconds)); });
}

void sim_write_late(const void* address, size_t size, double seconds) {
  SimBlock block;
  if (!sim_find(address, &block) || is_broken(block.device)) return;
  sim_begin_writing(address, size);
  Stream::current(block.device).queue([=, end = Clock::now() + duration_of(seconds)] {
    std::this_thread::sleep_until(end);
    sim_end_writing(address, size);
  });
}

int64_t sim_hold() {
  std::unique_lock lock(state.mutex);
  int64_t hold = ++state.last_hold;
  state.holds.insert(hold);
  lock.unlock();
  queue_unless_broken([hold] {
    std::unique_lock lock(state.mutex);
    state.released.wait(lock, [&] { return !state.holds.contains(hold); });
  });
  return hold;
}

void sim_release(int64_t hold) {
  std::lock_guard lock(state.mutex);
  state.holds.erase(hold);
  state.released.notify_all();
}

void sim_set_lag(double seconds) {
  std::lock_guard lock(state.mutex);
  state.lag = duration_of(seconds);
}

void sim_throttle(int direction, double rate) {
  std::lock_guard lock(state.mutex);
  state.rates[direction] = rate;
}

void sim_break(const char* reason, bool in_stream_order) {
  Task fail = [device = current_device, text = std::string(reason)] { break_device(device, text); };
  in_stream_order ? queue_unless_broken(fail) : fail();
}

void sim_fail_copy(int direction, int64_t after, bool is_sticky) {
  std::lock_guard lock(state.mutex);
  state.failures[direction] = {after, is_sticky};
}

int64_t sim_counter(int counter) { return counters[counter]; }

int64_t sim_copies(int device, int id) { return Stream::at(device, id).copies; }
}

}  // namespace sim
