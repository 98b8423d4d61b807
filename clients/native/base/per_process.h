#pragma once

#include <pthread.h>

namespace ranklink {

// A global that starts afresh in a forked child, since the parent's may be locked for ever.
template <class T>
T& per_process() {
  static T* instance = (pthread_atfork(nullptr, nullptr, [] { instance = new T; }), new T);
  return *instance;
}

}  // namespace ranklink
