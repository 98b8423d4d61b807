#pragma once

#include <Python.h>
#include <unistd.h>

namespace ranklink {

// Releases the GIL for a scope.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;

  // At exit, Python ends a daemon thread that asks for the GIL by unwinding it, which would abort
  // the process here and release buffers without the GIL further up. So the thread waits instead.
  ~Unlocked() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* const state_;
};

}  // namespace ranklink
