// What devices and ports report, InfiniBand's addresses, and asynchronous events.
#include <endian.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <optional>

#include "shim.h"

namespace shim {
namespace {

constexpr long kDefaultSubnet = 0xfe80'0000'0000'0000;
constexpr uint64_t kGuidBase = 0x0002'c903'0000'0000;
constexpr int kPartitions = 4;
constexpr long kFullMember = 0x8000;
constexpr uint32_t kNoSuchQueue = 0xfffffe;

// A context's async_fd is replaced with an epoll descriptor that watches both of these.
struct Events {
  int from_kernel;
  int from_shim;
  std::deque<ibv_event_type> waiting;
};
auto& events = *new std::map<ibv_context*, Events>;

// Device rxeN has the LID N + 1, and its GUID ends in that too.
int lid_of(const ibv_context* context) { return atoi(context->device->name + strlen("rxe")) + 1; }
std::string device_at(int lid) { return "rxe" + std::to_string(lid - 1); }
bool is_infiniband(const ibv_context* context) { return setting(context, "infiniband"); }

ibv_gid infiniband_gid(int lid) {
  return {.global = {htobe64(setting(device_at(lid), "subnet", kDefaultSubnet)),
                     htobe64(kGuidBase + lid)}};
}

long partition_at(std::string_view device, int index) {
  return setting(device, "pkey" + std::to_string(index), index == 0 ? 0xffff : 0);
}

// Two limited members of a partition cannot talk.
bool shares_partition(std::string_view device, long key) {
  for (int index = 0; index < kPartitions; ++index) {
    const long other = partition_at(device, index);
    if (key % kFullMember && key % kFullMember == other % kFullMember &&
        (key | other) & kFullMember) {
      return true;
    }
  }
  return false;
}

// The GID of a device's first IPv4 address, and its index.
std::optional<std::pair<ibv_gid, int>> roce_gid(int lid) {
  const std::string table = "/sys/class/infiniband/" + device_at(lid) + "/ports/1/gids/";
  for (int index = 1; index < 16; ++index) {
    FILE* file = fopen((table + std::to_string(index)).c_str(), "re");
    if (!file) break;
    ibv_gid gid{.raw = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}};
    uint8_t* ip = gid.raw + 12;
    const int found = fscanf(file, "0000:0000:0000:0000:0000:ffff:%2hhx%2hhx:%2hhx%2hhx", ip,
                             ip + 1, ip + 2, ip + 3);
    fclose(file);
    if (found == 4) return {{gid, index}};
  }
  return std::nullopt;
}

ibv_device** list_devices(int* total) {
  ibv_device** list = REAL(ibv_get_device_list)(nullptr);
  int kept = 0;
  for (ibv_device** each = list; each && *each; ++each) {
    if (!setting((*each)->name, "hidden")) list[kept++] = *each;
  }
  if (list) list[kept] = nullptr;
  if (total) *total = kept;
  return list;
}

ibv_context* open_device(ibv_device* device) {
  const ibv_context unopened{.device = device};
  ibv_context* context =
      enter(&unopened, "ibv_open_device") ? nullptr : REAL(ibv_open_device)(device);
  if (!context) return nullptr;
  const Locked locked;
  wrap_data_path(context);
  if (!setting(context, "events")) return context;
  const Events& added = events[context] = {context->async_fd, eventfd(0, EFD_CLOEXEC)};
  context->async_fd = epoll_create1(EPOLL_CLOEXEC);
  for (const int fd : {added.from_kernel, added.from_shim}) {
    fcntl(fd, F_SETFL, O_NONBLOCK);
    epoll_event readable{EPOLLIN};
    epoll_ctl(context->async_fd, EPOLL_CTL_ADD, fd, &readable);
  }
  return context;
}

int close_device(ibv_context* context) {
  const Locked locked;
  if (const auto removed = events.extract(context)) {
    close(removed.mapped().from_kernel);
    close(removed.mapped().from_shim);
  }
  return REAL(ibv_close_device)(context);
}

bool take_event(Events& from, ibv_async_event& event) {
  const Locked locked;
  if (!from.waiting.empty()) {
    event = {{.port_num = 1}, from.waiting.front()};
    from.waiting.pop_front();
    if (eventfd_t unused; from.waiting.empty()) eventfd_read(from.from_shim, &unused);
    return true;
  }
  // The kernel's record has the same layout: a pointer or port, and then the type.
  return read(from.from_kernel, &event, sizeof event) == sizeof event;
}

int get_async_event(ibv_context* context, ibv_async_event* event) {
  if (enter(context, "ibv_get_async_event")) return -1;
  if (!setting(context, "events")) return REAL(ibv_get_async_event)(context, event);
  Events& from = (Locked(), events.at(context));
  const int shown = (Locked(), context->async_fd);
  while (!take_event(from, *event)) {
    if (errno != EAGAIN || fcntl(shown, F_GETFL) & O_NONBLOCK) return -1;
    pollfd readable{shown, POLLIN};
    poll(&readable, 1, -1);
  }
  return 0;
}

int query_device(ibv_context* context, ibv_device_attr* found) {
  if (const int error = enter(context, "ibv_query_device")) return error;
  if (const int error = REAL(ibv_query_device)(context, found)) return error;
#define LIMIT(field) \
  found->field = std::min<long>(found->field, setting(context, #field, INT32_MAX))
  LIMIT(max_qp_wr), LIMIT(max_sge), LIMIT(max_cqe), LIMIT(max_qp_rd_atom);
  LIMIT(max_qp_init_rd_atom), LIMIT(max_srq), LIMIT(max_srq_wr), LIMIT(max_srq_sge);
#undef LIMIT
  if (is_infiniband(context)) found->max_pkeys = kPartitions;
  return 0;
}

int query_port(ibv_context* context, uint8_t number, _compat_ibv_port_attr* older) {
  if (const int error = enter(context, "ibv_query_port")) return error;
  if (const int error = REAL(ibv_query_port)(context, number, older)) return error;
  auto& port = *reinterpret_cast<ibv_port_attr*>(older);
  if (setting(context, "dead")) port.state = IBV_PORT_DOWN;
  if (!is_infiniband(context)) return 0;
  port.link_layer = IBV_LINK_LAYER_INFINIBAND;
  port.flags = setting(context, "grh_required") ? IBV_QPF_GRH_REQUIRED : 0;
  port.lid = lid_of(context);
  port.sm_lid = setting(context, "sm_lid", 1);
  port.gid_tbl_len = 1;
  port.pkey_tbl_len = kPartitions;
  return 0;
}

int query_gid(ibv_context* context, uint8_t port, int index, ibv_gid* gid) {
  if (enter(context, "ibv_query_gid")) return -1;
  if (!is_infiniband(context)) return REAL(ibv_query_gid)(context, port, index, gid);
  if (port != 1 || index != 0) return errno = EINVAL, -1;
  *gid = infiniband_gid(lid_of(context));
  return 0;
}

ssize_t query_gid_table(ibv_context* context, ibv_gid_entry* table, size_t room, uint32_t flags,
                        size_t size) {
  if (const int error = enter(context, "ibv_query_gid_table")) return -error;
  if (!is_infiniband(context)) return REAL(_ibv_query_gid_table)(context, table, room, flags, size);
  *table = {.gid = infiniband_gid(lid_of(context)), .port_num = 1, .gid_type = IBV_GID_TYPE_IB};
  return 1;
}

int query_pkey(ibv_context* context, uint8_t port, int index, __be16* key) {
  if (enter(context, "ibv_query_pkey")) return -1;
  if (!is_infiniband(context)) return REAL(ibv_query_pkey)(context, port, index, key);
  if (index >= kPartitions) return errno = EINVAL, -1;
  *key = htobe16(partition_at(context->device->name, index));
  return 0;
}

ibv_pd* alloc_pd(ibv_context* context) {
  return enter(context, "ibv_alloc_pd") ? nullptr : REAL(ibv_alloc_pd)(context);
}

ibv_comp_channel* create_comp_channel(ibv_context* context) {
  if (enter(context, "ibv_create_comp_channel")) return nullptr;
  return REAL(ibv_create_comp_channel)(context);
}

}  // namespace

KernelEvents::KernelEvents(ibv_context* context) : context_(context), shown_(context->async_fd) {
  if (events.contains(context)) context->async_fd = events.at(context).from_kernel;
}

int translate_address(const ibv_qp* queue, ibv_qp_attr& attributes, int mask, long& partition) {
  const ibv_context* context = queue->context;
  if (!is_infiniband(context)) return 0;
  if (mask & IBV_QP_PKEY_INDEX) {
    if (attributes.pkey_index >= kPartitions) return EINVAL;
    partition = partition_at(context->device->name, attributes.pkey_index);
    count(context, "queues_at_pkey" + std::to_string(attributes.pkey_index));
    attributes.pkey_index = 0;
  }
  if (!(mask & IBV_QP_AV)) return 0;
  ibv_ah_attr& route = attributes.ah_attr;
  if (route.is_global ? route.grh.sgid_index != 0 : setting(context, "grh_required")) return EINVAL;
  count(context, "global_routes", route.is_global);
  const ibv_gid peer = infiniband_gid(route.dlid), own = infiniband_gid(lid_of(context));
  const auto from = roce_gid(lid_of(context)), to = roce_gid(route.dlid);
  if (!from) return ENETDOWN;
  // A fabric takes any address, and drops the packets that it cannot deliver.
  const bool arrives = to && shares_partition(device_at(route.dlid), partition) &&
                       (route.is_global ? memcmp(&peer, &route.grh.dgid, sizeof peer) == 0
                                        : peer.global.subnet_prefix == own.global.subnet_prefix);
  if (!arrives) attributes.dest_qp_num = kNoSuchQueue;
  route.is_global = 1;
  route.grh.dgid = (arrives ? to : from)->first;
  route.grh.sgid_index = from->second;
  route.grh.hop_limit = 64;
  return 0;
}

Wrappers device_wrappers() {
  return {WRAP(ibv_get_device_list, list_devices),
          WRAP(ibv_open_device, open_device),
          WRAP(ibv_close_device, close_device),
          WRAP(ibv_get_async_event, get_async_event),
          WRAP(ibv_query_device, query_device),
          WRAP(ibv_query_port, query_port),
          WRAP(ibv_query_gid, query_gid),
          WRAP(_ibv_query_gid_table, query_gid_table),
          WRAP(ibv_query_pkey, query_pkey),
          WRAP(ibv_alloc_pd, alloc_pd),
          WRAP(ibv_create_comp_channel, create_comp_channel)};
}

extern "C" [[gnu::visibility("default")]] void shim_raise_event(const char* device, int type) {
  const Locked locked;
  for (auto& [context, to] : events) {
    if (strcmp(context->device->name, device) != 0) continue;
    to.waiting.push_back(static_cast<ibv_event_type>(type));
    eventfd_write(to.from_shim, 1);
  }
}

}  // namespace shim
