// Stands in for this directory's other files where there are no verbs headers to build with.
#include "base/failure.h"
#include "transport/verbs/verbs.h"

namespace ranklink {
namespace {

[[noreturn]] void refuse() {
  throw Failure{Code::kUnavailable,
                "ranklink was built without the verbs headers; install libibverbs-dev (Debian, "
                "Ubuntu) or rdma-core-devel (RHEL, SUSE), then reinstall ranklink with pip's "
                "--force-reinstall --no-cache-dir"};
}

}  // namespace

std::vector<Port> list_ports() { refuse(); }
std::unique_ptr<PortEvents> watch_ports() { refuse(); }
std::shared_ptr<RdmaPath> make_path(const PathSettings&) { refuse(); }
std::unique_ptr<Transport> open_rdma(std::vector<WeightedPath>, Fd, OnLoss) { refuse(); }

}  // namespace ranklink
