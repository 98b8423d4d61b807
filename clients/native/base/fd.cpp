#include "base/fd.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

#include "base/failure.h"

namespace ranklink {
namespace {

unsigned depth = 0;

struct Registry {
  std::mutex mutex;
  std::vector<bool> owned;  // Indexed by descriptor, so that the child allocates nothing.
};

Registry& registry();

void close_in_child() {
  auto& owned = registry().owned;
  for (size_t number = 0; number < owned.size(); ++number) {
    if (owned[number]) ::close(static_cast<int>(number));
    owned[number] = false;
  }
  ++depth;
  registry().mutex.unlock();
}

Registry& registry() {
  // Never destroyed, since descriptors may still be closing while the process exits.
  static Registry* const instance = [] {
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   close_in_child);
    return new Registry;
  }();
  return *instance;
}

}  // namespace

unsigned fork_depth() { return depth; }

Fd::Fd(int number) : number_(number), depth_(depth) {
  std::lock_guard lock(registry().mutex);
  auto& owned = registry().owned;
  if (owned.size() <= static_cast<size_t>(number)) owned.resize(number + 1);
  owned[number] = true;
}

Fd::~Fd() {
  if (number_ < 0 || depth_ != depth) return;
  std::lock_guard lock(registry().mutex);
  registry().owned[number_] = false;
  ::close(number_);
}

Fd Fd::opened(int result, const char* what) {
  if (result < 0) throw system_failure(what);
  return Fd(result);
}

}  // namespace ranklink
