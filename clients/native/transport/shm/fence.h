// Stops the puts of a peer that has been excluded while it was frozen in the middle of one.
//
// No process can take a mapping away from another. So the owner sets a flag, and sends each of the
// peer's threads a signal. A thread that wakes up runs the handler before its next instruction, and
// the handler leaves the copy.
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <sys/types.h>

#include <atomic>
#include <cstdint>

namespace ranklink {

// Signals every thread of a process. It does no harm to one that is not copying.
void interrupt_copies(pid_t process);

class FencedCopy {
 public:
  // Returns `copy()`, or false if `fenced` is set before that returns. `copy` may be left at any
  // point, so it must not allocate, lock or own anything.
  static bool run(const std::atomic<uint32_t>& fenced, auto copy) {
    const pthread_key_t running = key();
    FencedCopy self(fenced);
    if (sigsetjmp(self.escape_, /*savemask=*/0)) return false;
    pthread_setspecific(running, &self);
    const bool is_copied = !fenced.load() && copy();
    pthread_setspecific(running, nullptr);
    return is_copied;
  }

 private:
  explicit FencedCopy(const std::atomic<uint32_t>& fenced) : fenced_(fenced) {}

  // Holds each thread's copy. Unlike a thread_local in a module, reading it never allocates.
  static pthread_key_t key();
  static void on_signal(int);

  const std::atomic<uint32_t>& fenced_;
  sigjmp_buf escape_;
};

}  // namespace ranklink
