// Counts registrations, and keeps them from a forked child as libibverbs can.
#include <sys/mman.h>

#include "shim.h"

namespace shim {
namespace {

void count_live(const ibv_mr& region, long sign) {
  constexpr uintptr_t kPage = 4096;
  const auto start = reinterpret_cast<uintptr_t>(region.addr);
  const long pages = (start + region.length + kPage - 1) / kPage - start / kPage;
  count(region.context, "live_registrations", sign);
  count(region.context, "locked_bytes", sign * pages * long{kPage});
  if (setting(region.context, "fork_safe")) {
    madvise(reinterpret_cast<void*>(start / kPage * kPage), pages * kPage,
            sign > 0 ? MADV_DONTFORK : MADV_DOFORK);
  }
}

ibv_mr* register_at(ibv_pd* domain, void* start, size_t size, uint64_t iova, unsigned access) {
  if (enter(domain->context, "ibv_reg_mr")) return nullptr;
  ibv_mr* region = REAL(ibv_reg_mr_iova2)(domain, start, size, iova, access);
  if (!region) return nullptr;
  count_live(*region, 1);
  count(domain->context, "relaxed_registrations", (access & IBV_ACCESS_RELAXED_ORDERING) != 0);
  return region;
}

ibv_mr* register_in_place(ibv_pd* domain, void* start, size_t size, int access) {
  return register_at(domain, start, size, reinterpret_cast<uintptr_t>(start), access);
}

int deregister(ibv_mr* region) {
  if (const int error = enter(region->context, "ibv_dereg_mr")) return error;
  const ibv_mr was = *region;
  const int error = REAL(ibv_dereg_mr)(region);
  if (!error) count_live(was, -1);
  return error;
}

}  // namespace

Wrappers memory_wrappers() {
  return {WRAP(ibv_reg_mr, register_in_place), WRAP(ibv_reg_mr_iova2, register_at),
          WRAP(ibv_dereg_mr, deregister)};
}

}  // namespace shim
