#include "base/fd.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

#include "base/failure.h"

namespace ranklink {
namespace {

unsigned depth = 0;

struct OwnedDescriptors {
  std::mutex mutex;
  std::vector<bool> owned;  // Indexed by descriptor, so that the child allocates nothing.
};

OwnedDescriptors& owned_descriptors();

void close_in_child() {
  auto& owned = owned_descriptors().owned;
  for (size_t number = 0; number < owned.size(); ++number) {
    if (owned[number]) ::close(static_cast<int>(number));
    owned[number] = false;
  }
  ++depth;
  owned_descriptors().mutex.unlock();
}

OwnedDescriptors& owned_descriptors() {
  // Never destroyed, since descriptors may still be closing while the process exits.
  static OwnedDescriptors* const instance = [] {
    pthread_atfork([] { owned_descriptors().mutex.lock(); },
                   [] { owned_descriptors().mutex.unlock(); }, close_in_child);
    return new OwnedDescriptors;
  }();
  return *instance;
}

}  // namespace

unsigned fork_depth() { return depth; }

Fd::Fd(int number) : number_(number), depth_(depth) {
  std::lock_guard lock(owned_descriptors().mutex);
  auto& owned = owned_descriptors().owned;
  if (owned.size() <= static_cast<size_t>(number)) owned.resize(number + 1);
  owned[number] = true;
}

Fd::~Fd() {
  if (number_ < 0 || depth_ != depth) return;
  std::lock_guard lock(owned_descriptors().mutex);
  owned_descriptors().owned[number_] = false;
  ::close(number_);
}

Fd Fd::opened(int result, const char* what) {
  if (result < 0) throw system_failure(what);
  return Fd(result);
}

}  // namespace ranklink
