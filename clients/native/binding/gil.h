#pragma once

#include <Python.h>
#include <unistd.h>

namespace ranklink {

// Releases the GIL for a scope.
class GilRelease {
 public:
  GilRelease() : state_(PyEval_SaveThread()) {}
  GilRelease(const GilRelease&) = delete;

  // At exit, Python ends a daemon thread that asks for the GIL by unwinding it, which would abort
  // the process here and release buffers without the GIL further up. So the thread waits instead.
  ~GilRelease() {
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
