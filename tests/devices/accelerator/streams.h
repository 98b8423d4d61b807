// The simulated device's queues and copy engines.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

namespace sim {

constexpr int kMostDevices = 8;
// As on CUDA: the default stream, and a pool that is handed out in turn.
constexpr int kStreams = 33;

using Clock = std::chrono::steady_clock;
using Task = std::function<void()>;

// In the order of `COUNTERS` in __init__.py.
enum Counter {
  kDeviceSynchronizations,
  kPinnedBytes,
  kPeakPinnedBytes,
  kPinnedAllocations,
  kRecordStreamCalls,
  kBytesToDevice,
  kBytesToHost,
  kBytesOnDevice,
  kCounters
};
extern std::array<std::atomic<int64_t>, kCounters> counters;

// In the order of `DIRECTIONS` in __init__.py.
enum Direction { kToDevice, kToHost, kOnDevice, kDirections };

// Throws what Python sees as torch.AcceleratorError.
[[noreturn]] void raise(const std::string& message);

class Stream;

// A point in a stream. One that was never recorded has passed.
struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;

  // Unlike the others, this does not throw on a broken device.
  bool has_passed() const;
  bool query() const;
  void synchronize() const;
};

// Runs tasks in order, on a thread that exists while there are any. Once the device is broken,
// every call throws and queued tasks are dropped.
class Stream {
 public:
  static Stream& at(int device, int64_t id);
  static Stream& current(int device);
  static Stream& from_pool(int device);

  int device() const { return device_; }
  int id() const { return id_; }
  void make_current();

  // A task that throws breaks the device.
  void queue(Task task);
  // Waits for its turn, and runs the task on the calling thread.
  void run(const Task& task);
  Event record();
  void wait_for(Event event);

  std::atomic<int64_t> copies = 0;

 private:
  friend Event;
  friend void break_device(int device, const std::string& reason);

  struct Queued {
    Task task;
    uint64_t position;
    Clock::time_point start;
  };

  void serve();
  void finish(std::unique_lock<std::mutex>& lock);

  int device_ = 0;
  int id_ = 0;
  std::deque<Queued> tasks_;
  uint64_t issued_ = 0;
  std::atomic<uint64_t> finished_ = 0;
  bool has_thread_ = false;
  std::condition_variable may_start_;
  std::condition_variable advanced_;
};

extern int device_count;
extern thread_local int current_device;

void synchronize_device(int device);
void break_device(int device, const std::string& reason);

// One copy's use of an engine. It is made at the call, and throws there if a failure is due.
class Transfer {
 public:
  Transfer(Stream& stream, Direction direction, size_t size);

  void move(void* to, const void* from) const;
  // For a copy that converts or has strides.
  void move(const Task& copy) const;

 private:
  // Waits until the engine is free, and returns when this copy may end.
  Clock::time_point occupy_engine() const;

  int device_;
  Direction direction_;
  size_t size_;
  Clock::time_point issued_ = Clock::now();
  bool breaks_device_ = false;
};

}  // namespace sim
