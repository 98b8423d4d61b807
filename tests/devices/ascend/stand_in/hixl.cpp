#include "hixl.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "../../accelerator/memory.h"

namespace stand_in {
namespace {

constexpr int32_t kDeviceMemory = 0, kHostMemory = 1;

std::mutex mutex;
auto& objects = *new std::set<void*>;
auto& cuts = *new std::map<std::string, bool>;
int pool_users = 0, pool_size = 0, streams_taken = 0;

// A flat JSON object of integers.
bool parse(const char* text, std::map<std::string, long>& values) {
  char key[128], separator = ',';
  int used = 0;
  if (std::sscanf(text, " { } %n", &used); used > 0) return !text[used];
  if (std::sscanf(text, " {%n", &used); used == 0) return false;
  for (long value; separator == ','; values[key] = value) {
    text += used;
    if (std::sscanf(text, " \"%127[^\"]\" : %ld %c %n", key, &value, &separator, &used) != 3) {
      return false;
    }
  }
  return separator == '}' && !text[used];
}

void release(const Range& range) {
  count("registrations", -1);
  if (range.type == kHostMemory) {
    count_pinned(range.address, range.size, -1);
  } else {
    sim_unregister(reinterpret_cast<void*>(range.address));
    count("registered_device_bytes", -range.size);
  }
}

template <class Move>
bool move_all(int socket, short event, size_t size, const Patience& goes_on, Move move) {
  for (size_t done = 0; done < size;) {
    const ssize_t moved = move(done);
    if (moved > 0) {
      done += moved;
      continue;
    }
    if (moved == 0 || errno != EAGAIN || (goes_on && !goes_on())) return false;
    pollfd watched{socket, event, 0};
    poll(&watched, 1, goes_on ? 10 : -1);
  }
  return true;
}

}  // namespace

extern "C" void stand_in_cut(const char* address, bool waits_for_ever) {
  std::lock_guard lock(mutex);
  cuts[address] = waits_for_ever;
}

std::optional<bool> cut_of(const Nic& nic) {
  std::lock_guard lock(mutex);
  const auto found = cuts.find(nic.address);
  return found == cuts.end() ? std::nullopt : std::optional(found->second);
}

void insist_zero(const void* record, size_t from, size_t to) {
  for (; from < to; ++from) insist(!field<char>(record, from), "spare bytes are not zero");
}

Nic read_endpoint(const void* endpoint) {
  Nic nic{field<int32_t>(endpoint, 0), {}};
  const auto type = field<int32_t>(endpoint, 4);
  insist((type == 0 || type == 1) && field<int32_t>(endpoint, 44) == 0,
         "only IP endpoints on a device are simulated");
  insist_zero(endpoint, type ? 24 : 12, 44);
  insist_zero(endpoint, 64, 160);
  inet_ntop(type ? AF_INET6 : AF_INET, static_cast<const char*>(endpoint) + 8, nic.address,
            sizeof nic.address);
  return nic;
}

Status check_local(const void* endpoint) {
  const int own = current_physical_id();
  if (own < 0) return kNoContext;
  return field<int32_t>(endpoint, 48) / 2 == own / 2 ? kOk : kBadParameter;
}

Status join_pool(const void* config, int* listen_port) {
  insist_zero(config, 8, 128);
  const char* json = field<const char*>(config, 0);
  std::map<std::string, long> values;
  if (json && *json && !parse(json, values)) return kBadParameter;
  const auto value = [&](const char* name, long otherwise) {
    return values.try_emplace(std::string("comm_resource_config.") + name, otherwise).first->second;
  };
  const long port = value("listen_port", 16666), qos = value("qos", 0);
  const long size = value("max_active_channels", 128);
  if (size < 1 || (listen_port ? port < 1 || port > 65535 : qos < 0 || qos > 7)) {
    return kBadParameter;
  }
  if (listen_port) *listen_port = port;
  std::lock_guard lock(mutex);
  if (pool_users > 0 && size != pool_size) return kBadParameter;
  pool_size = size;
  ++pool_users;
  return kOk;
}

void leave_pool() {
  std::lock_guard lock(mutex);
  --pool_users;
}

bool take_stream() {
  std::lock_guard lock(mutex);
  return streams_taken < pool_size && ++streams_taken;
}

void return_stream() {
  std::lock_guard lock(mutex);
  --streams_taken;
}

bool covers(std::vector<Range> ranges, uint64_t address, uint64_t size) {
  const uint64_t end = address + size;
  if (end <= address) return false;
  std::ranges::sort(ranges, {}, &Range::address);
  for (const Range& range : ranges) {
    if (range.address <= address) address = std::max(address, range.address + range.size);
  }
  return address >= end;
}

std::pair<char*, uint64_t> locate(uint64_t address, uint64_t size) {
  char* const pointer = reinterpret_cast<char*>(address);
  SimBlock block;
  if (!sim_find(pointer, &block)) return {pointer, size};
  size = std::min<uint64_t>(size, static_cast<char*>(block.address) + block.size - pointer);
  insist(!sim_is_unfinished(pointer, size),
         "a transfer overtook the kernel that writes its buffer");
  return {static_cast<char*>(sim_alias(pointer, size)), size};
}

Registry::~Registry() {
  for (const auto& [handle, range] : ranges_) release(range);
}

Status Registry::add(const char* tag, const void* memory, void** handle) {
  if (!memory || !handle) return kBadParameter;
  Range range{
      field<int32_t>(memory, 0), field<uint64_t>(memory, 8), field<uint64_t>(memory, 16), {}};
  if (!range.address || !range.size) return kBadParameter;
  for (const auto& [_, other] : ranges_) {
    if (range.address < other.address + other.size && other.address < range.address + range.size) {
      return kBadParameter;
    }
  }
  void* const pointer = reinterpret_cast<void*>(range.address);
  const bool is_device = range.type == kDeviceMemory;
  insist(is_device ? sim_alias(pointer, range.size) && sim_register(pointer)
                   : range.type == kHostMemory && count_pinned(range.address, range.size, 1),
         "memory is registered with the wrong type, or was not allocated by CANN");
  count("registrations", 1);
  if (is_device) count("registered_device_bytes", range.size);
  std::snprintf(range.tag, sizeof range.tag, "%s", tag ?: "");
  static std::atomic<uintptr_t> last_handle = 0;
  ranges_[*handle = reinterpret_cast<void*>(++last_handle)] = range;
  return kOk;
}

Status Registry::remove(void* handle) {
  const auto entry = ranges_.extract(handle);
  if (entry) release(entry.mapped());
  return entry ? kOk : kBadParameter;
}

std::vector<Range> Registry::list() const {
  std::vector<Range> ranges;
  for (const auto& [handle, range] : ranges_) ranges.push_back(range);
  return ranges;
}

void* adopt(Object* object) {
  count("objects", 1);
  std::lock_guard lock(mutex);
  return *objects.insert(object).first;
}

Object* begin_call(void* handle) {
  std::lock_guard lock(mutex);
  insist(objects.contains(handle), "a handle is used after Destroy");
  ++static_cast<Object*>(handle)->calls;
  return static_cast<Object*>(handle);
}

void end_call(Object* object) {
  std::lock_guard lock(mutex);
  --object->calls;
}

void destroy(void* handle) {
  Object* const object = begin_call(handle);
  {
    std::lock_guard lock(mutex);
    insist(object->calls == 1, "Destroy overlaps another call");
    objects.erase(handle);
  }
  delete object;
  leave_pool();
  count("objects", -1);
}

int open_socket(const std::string& host, uint32_t port, bool is_listener) {
  sockaddr_in address{AF_INET, htons(port), {}, {}};
  insist(inet_pton(AF_INET, host.c_str(), &address.sin_addr) == 1 && host.starts_with("127."),
         "only 127.0.0.0/8 may be used");
  const int made = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
  const linger reset{1, 0};
  setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  setsockopt(made, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  const auto* name = reinterpret_cast<sockaddr*>(&address);
  if (is_listener ? bind(made, name, sizeof address) == 0 && listen(made, 16) == 0
                  : connect(made, name, sizeof address) == 0) {
    return made;
  }
  close(made);
  return -1;
}

bool write_all(int socket, const void* data, size_t size, const Patience& goes_on) {
  return move_all(socket, POLLOUT, size, goes_on, [&](size_t done) {
    return send(socket, static_cast<const char*>(data) + done, size - done,
                MSG_DONTWAIT | MSG_NOSIGNAL);
  });
}

bool read_all(int socket, void* data, size_t size, const Patience& goes_on) {
  return move_all(socket, POLLIN, size, goes_on, [&](size_t done) {
    return recv(socket, static_cast<char*>(data) + done, size - done, MSG_DONTWAIT);
  });
}

}  // namespace stand_in
