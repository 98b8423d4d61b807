// Replaces this folder's other files in a build that has no verbs headers.
#include "base/failure.h"
#include "transport/verbs/verbs.h"

namespace ranklink {
namespace {

[[noreturn]] void throw_unavailable() {
  throw Failure{Code::kUnavailable,
                "ranklink was built without the verbs headers; install libibverbs-dev (Debian, "
                "Ubuntu) or rdma-core-devel (RHEL, SUSE), then reinstall ranklink with pip's "
                "--force-reinstall --no-cache-dir"};
}

}  // namespace

std::vector<Port> list_ports() { throw_unavailable(); }
std::unique_ptr<PortEvents> watch_ports() { throw_unavailable(); }
std::shared_ptr<RdmaPath> make_path(const PathSettings&) { throw_unavailable(); }
std::unique_ptr<ReachabilityCheck> make_reachability_check(const PathSettings&) {
  throw_unavailable();
}
std::unique_ptr<Transport> open_rdma(std::vector<WeightedPath>, Fd, bool, OnChange) {
  throw_unavailable();
}

}  // namespace ranklink
