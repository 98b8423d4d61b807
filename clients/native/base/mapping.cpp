#include "base/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/failure.h"

namespace ranklink {

Mapping::Mapping(const Fd& file, size_t size) : size_(size) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  require(seals >= 0 && (seals & F_SEAL_SHRINK), "shared memory is not a sealed memfd");
  struct stat status;
  require(fstat(file.get(), &status) == 0 && static_cast<size_t>(status.st_size) >= size,
          "shared memory is smaller than it is said to be");
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) throw system_failure("cannot map shared memory");
  data_ = static_cast<std::byte*>(address);
}

Mapping::~Mapping() {
  if (data_) munmap(data_, size_);
}

void reserve(const Fd& file, size_t size) {
  while (fallocate(file.get(), 0, 0, static_cast<off_t>(size)) != 0) {
    if (errno == EINTR) continue;
    const bool is_limited = errno == EFBIG;
    Failure why =
        system_failure("cannot reserve " + std::to_string(size) + " bytes of shared memory");
    if (is_limited) why.text += "; raise the limit on file size (`ulimit -f`)";
    throw why;
  }
}

uint64_t largest_file() {
  rlimit limit;
  getrlimit(RLIMIT_FSIZE, &limit);
  return limit.rlim_cur;
}

Fd create_memfd(const char* name, size_t size) {
  // A memfd has no size limit: reserving more than the machine has would wake the OOM killer.
  struct sysinfo machine;
  sysinfo(&machine);
  const uint64_t memory = uint64_t{machine.totalram} * machine.mem_unit;
  if (size > memory) {
    throw Failure{Code::kUnavailable, "cannot allocate " + std::to_string(size) +
                                          " bytes: this machine has " + std::to_string(memory)};
  }
  Fd file = Fd::opened(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "cannot make a memfd");
  reserve(file, size);
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw system_failure("cannot seal a memfd");
  }
  return file;
}

}  // namespace ranklink
