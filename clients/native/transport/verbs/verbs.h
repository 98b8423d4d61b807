// This folder's interface. It needs no verbs header. Where libibverbs is missing, each function
// throws an Unavailable failure.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/fd.h"
#include "transport/transport.h"

namespace ranklink {

using GidBytes = std::array<uint8_t, 16>;

struct Gid {
  int index;
  GidBytes bytes;
  std::string type;
  unsigned interface;  // The network interface's index, or 0.
};

struct Port {
  std::string device;
  std::string sysfs;
  int number;
  std::string state;
  bool is_ethernet;
  int mtu;
  int megabits;
  int lid;
  int manager_lid;  // Of the InfiniBand subnet manager.
  std::vector<Gid> gids;
};

std::vector<Port> list_ports();

// Readable when a port or a GID table has changed, on a device that existed when this object was
// made.
class PortEvents {
 public:
  virtual ~PortEvents() = default;
  virtual int fd() const = 0;
  virtual void clear() = 0;
};
std::unique_ptr<PortEvents> watch_ports();

struct PathSettings {
  std::string device;
  int port;
  int gid_index;
  int queue_pairs;
  int traffic_class;
  int service_level;
  int timeout;
  int retry_count;
  int partition_key = 0;  // 0 for the first in the port's table.
  bool relaxed_ordering = false;
  std::string peer_node;  // For error texts. Empty if unknown.
};

// What the other end of a path needs in order to connect to it.
struct QueueAddress {
  GidBytes gid;
  int lid;
  int mtu;
  std::vector<uint32_t> numbers;
  uint32_t first_packet;
  int reads;  // How many RDMA reads it can serve at once.
  bool needs_grh = false;
};

// One NIC's queue pairs to one peer.
class RdmaPath {
 public:
  virtual ~RdmaPath() = default;
  virtual QueueAddress address() const = 0;
  // If this fails, the path counts as lost from the start. It can take seconds, so it runs on a
  // thread of its own, beside other paths' calls and before the transport opens.
  virtual void connect(const QueueAddress& peer) = 0;
  // Makes the path count as lost. It may come before connect().
  virtual void fail(const std::string& reason) = 0;
};
std::shared_ptr<RdmaPath> make_path(const PathSettings& settings);

// For a path that the daemons could only guess at. Both ends run it at once, and each keeps it
// until the other has finished.
class ReachabilityCheck {
 public:
  virtual ~ReachabilityCheck() = default;
  virtual QueueAddress address() const = 0;
  // Returns why the peer cannot be reached, or nothing. It can take seconds.
  virtual std::string run(const QueueAddress& peer) = 0;
};
std::unique_ptr<ReachabilityCheck> make_reachability_check(const PathSettings& settings);

struct WeightedPath {
  std::shared_ptr<RdmaPath> path;
  uint32_t weight;  // 0 for a backup.
};
constexpr size_t kMaxPaths = 16;

// Called when a path is lost or comes back, with a bit for each that is lost now, and the reason.
using OnChange = std::function<void(uint32_t lost, std::string reason)>;

// Both ends list the paths in the same order. The socket is used when all are lost. Exactly one
// end is the leader, which decides when to try a lost path again.
std::unique_ptr<Transport> open_rdma(std::vector<WeightedPath> paths, Fd socket, bool is_leader,
                                     OnChange on_change);

}  // namespace ranklink
