#include "transport/verbs/library.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

namespace ranklink {
namespace {

void* loaded(void* result) {
  if (result) return result;
  throw Failure{Code::kUnavailable,
                std::string("libibverbs cannot be loaded (") + dlerror() +
                    "); install rdma-core 32 or later, which is libibverbs1 and ibverbs-providers "
                    "on Debian and Ubuntu"};
}

}  // namespace

Library::Library() : handle_(loaded(dlopen("libibverbs.so.1", RTLD_NOW))) {}

void* Library::find(const char* name) const { return loaded(dlsym(handle_, name)); }

const Library& Library::get() {
  static const Library library;
  return library;
}

Failure verbs_failure(const std::string& what) {
  const int number = errno;
  rlimit limit;
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if ((number != ENOMEM && number != EPERM) || limit.rlim_cur == RLIM_INFINITY) {
    return {Code::kUnavailable, what + ": " + describe_errno(number)};
  }
  return {Code::kUnavailable,
          what + ": the rank's own process (pid " + std::to_string(getpid()) + ") may lock only " +
              std::to_string(limit.rlim_cur) +
              " bytes in all (RLIMIT_MEMLOCK); start it under `ulimit -l unlimited`, "
              "LimitMEMLOCK=infinity or `docker run --ulimit memlock=-1`"};
}

void make_nonblocking(int fd) { fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK); }

}  // namespace ranklink
