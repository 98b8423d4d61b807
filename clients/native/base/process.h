#pragma once

#include <pthread.h>
#include <signal.h>

namespace ranklink {

// A global that starts afresh in a forked child, since the parent's may be locked for ever.
template <class T>
T& per_process() {
  static T* instance = (pthread_atfork(nullptr, nullptr, [] { instance = new T; }), new T);
  return *instance;
}

// A process ignores it unless it has a handler.
constexpr int kFenceSignal = SIGURG;

// Names the calling thread, and leaves all other signals to Python's threads.
inline void become_background_thread(const char* name) {
  sigset_t signals;
  sigfillset(&signals);
  sigdelset(&signals, kFenceSignal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  pthread_setname_np(pthread_self(), name);
}

}  // namespace ranklink
