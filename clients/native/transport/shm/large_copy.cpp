#include "transport/shm/large_copy.h"

#include <sched.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <condition_variable>
#include <mutex>
#include <optional>

#include "base/clock.h"
#include "base/process.h"

namespace ranklink {
namespace {

// The next copy tends to follow at once, and a wake-up takes as long as a short copy.
constexpr Duration kStayAwake = 150us;
constexpr Duration kLifeWhenIdle = 200ms;

class CopyThread {
 public:
  void run(uint16_t count, const std::function<void(unsigned)>& part) {
    part_ = &part;
    done_by_thread_.store(0, std::memory_order_relaxed);
    left_.store({0, count});
    if (!is_awake_.load() || sched_getcpu() != avoided_cpu_) wake();
    unsigned own = 0;
    for (; const auto number = take(/*first=*/true); ++own) part(*number);
    while (own + done_by_thread_.load(std::memory_order_acquire) < count) sched_yield();
  }

  std::mutex in_use;

 private:
  // The two threads work from opposite ends, so that each finds the same bytes in its cache next
  // time.
  struct alignas(4) Range {
    uint16_t first, end;
  };

  bool has_work() const {
    const Range left = left_.load();
    return left.first < left.end;
  }

  std::optional<unsigned> take(bool first) {
    for (Range left = left_.load(); left.first < left.end;) {
      const Range rest{uint16_t(left.first + first), uint16_t(left.end - !first)};
      if (left_.compare_exchange_weak(left, rest)) return first ? left.first : rest.end;
    }
    return std::nullopt;
  }

  void wake() {
    std::lock_guard lock(mutex_);
    if (const int cpu = sched_getcpu(); !thread_ || cpu != avoided_cpu_) {
      // On a busy machine, the kernel might otherwise wake the thread on the caller's core.
      cpu_set_t others;
      if (cpu < 0 || sched_getaffinity(0, sizeof others, &others) != 0) return;
      CPU_CLR(cpu, &others);
      if (CPU_COUNT(&others) == 0 || !(thread_ || start())) return;
      pthread_setaffinity_np(*thread_, sizeof others, &others);
      avoided_cpu_ = cpu;
    }
    has_work_.notify_one();
  }

  bool start() {
    const auto serve = [](void* self) -> void* {
      return static_cast<CopyThread*>(self)->serve(), self;
    };
    pthread_t thread;
    if (pthread_create(&thread, nullptr, serve, this) != 0) return false;
    pthread_detach(thread);
    thread_ = thread;
    return true;
  }

  void serve() {
    become_background_thread("ranklink-copy");
    for (;;) {
      is_awake_.store(true);
      for (Time worked = Clock::now(); Clock::now() - worked < kStayAwake; sched_yield()) {
        for (; const auto number = take(/*first=*/false); worked = Clock::now()) {
          (*part_)(*number);
          done_by_thread_.fetch_add(1, std::memory_order_release);
        }
      }
      std::unique_lock lock(mutex_);
      is_awake_.store(false);
      if (!has_work_.wait_for(lock, kLifeWhenIdle, [&] { return has_work(); })) {
        return thread_.reset();
      }
    }
  }

  const std::function<void(unsigned)>* part_ = nullptr;
  std::atomic<Range> left_ = {};
  std::atomic<unsigned> done_by_thread_ = 0;
  std::atomic<bool> is_awake_ = false;
  int avoided_cpu_ = -1;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::optional<pthread_t> thread_;
};

}  // namespace

void on_two_cores(uint16_t count, const std::function<void(unsigned)>& part) {
  CopyThread& thread = per_process<CopyThread>();
  if (std::unique_lock lock(thread.in_use, std::try_to_lock); lock) return thread.run(count, part);
  for (unsigned number = 0; number < count; ++number) part(number);
}

void copy_past_cache(std::byte* into, const std::byte* from, size_t size) {
  size_t done = 0;
#ifdef __x86_64__
  constexpr size_t kLine = 64;
  done = std::min(size, -reinterpret_cast<uintptr_t>(into) % kLine);
  std::memcpy(into, from, done);
  for (; size - done >= kLine; done += kLine) {
    for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(into + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(into + done, from + done, size - done);
}

}  // namespace ranklink
