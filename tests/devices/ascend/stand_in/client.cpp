// HIXL's client. Its thread plays the stream, which carries out transfers late and in order.
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <memory>
#include <thread>
#include <utility>

#include "hixl.h"

namespace stand_in {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr int32_t kWaiting = 0, kDone = 1, kTransferFailed = 3;
constexpr size_t kMaxUnpolled = 4096;
constexpr auto kLag = 50us;
// Destroy lets the chunk that is on the wire land, unless the peer is frozen.
constexpr auto kLastChunkPatience = 1s;

struct Operation {
  uint64_t remote;
  uint64_t local;
  uint64_t size;
};

struct Transfer {
  bool is_put;
  std::vector<Operation> operations;
  int32_t state = kWaiting;
  bool was_polled = false;
};

Patience for_milliseconds(uint32_t milliseconds) {
  return [end = Clock::now() + 1ms * milliseconds] { return Clock::now() < end; };
}

struct Client final : Object {
  ~Client() override {
    {
      std::lock_guard lock(mutex);
      destroyed_at = Clock::now();
      is_destroyed = true;
      changed.notify_all();
    }
    if (stream.joinable()) stream.join();
    if (!unpolled.empty()) return_stream();
    close(socket);
  }

  std::optional<bool> cut() const { return cut_of(local) ? cut_of(local) : cut_of(remote); }

  Status call(const Request& request, const void* bytes, const Patience& goes_on) const {
    Status status;
    if (write_all(socket, &request, sizeof request, goes_on) &&
        (!bytes || write_all(socket, bytes, request.size, goes_on)) &&
        read_all(socket, &status, sizeof status, goes_on)) {
      return status;
    }
    return goes_on() ? kFailed : kTimeout;
  }

  // An untagged region has no slot among the tags.
  Status import(const Patience& goes_on) {
    std::lock_guard on_wire(wire);
    if (const Status status = call({Request::kList, 0, 0, {}, 0}, nullptr, goes_on)) return status;
    uint64_t size;
    if (!read_all(socket, &size, sizeof size, goes_on)) return kFailed;
    imported.resize(size / sizeof(Range));
    if (!read_all(socket, imported.data(), size, goes_on)) return kFailed;
    listed.clear();
    tags.clear();
    for (Range& range : imported) {
      listed.insert(listed.end(), {uint64_t(range.type), range.address, range.size});
      if (*range.tag) tags.push_back(range.tag);
    }
    return kOk;
  }

  // A dead peer shows as a failure or as endless waiting, as STAND_IN_DEAD_PEER says.
  int32_t carry(const Transfer& transfer) {
    const Patience goes_on = [&] {
      return !is_destroyed || Clock::now() < destroyed_at + kLastChunkPatience;
    };
    const bool waits = std::string(std::getenv("STAND_IN_DEAD_PEER") ?: "") == "waiting";
    for (const auto& [remote, local, total] : transfer.operations) {
      for (uint64_t done = 0; done < total;) {
        if (is_destroyed) return kWaiting;
        if (const auto waits_for_ever = cut()) return *waits_for_ever ? kWaiting : kTransferFailed;
        const auto [own, size] = locate(local + done, std::min(total - done, kChunkBytes));
        const Request request{
            transfer.is_put ? Request::kPut : Request::kGet, remote + done, size, {}, 0};
        std::lock_guard on_wire(wire);
        if (call(request, transfer.is_put ? own : nullptr, goes_on) != kOk ||
            (!transfer.is_put && !read_all(socket, own, size, goes_on))) {
          return waits ? kWaiting : kTransferFailed;
        }
        count(transfer.is_put ? "bytes_put" : "bytes_got", size);
        done += size;
      }
    }
    return kDone;
  }

  void run() {
    std::unique_lock lock(mutex);
    while (changed.wait(lock, [&] { return is_destroyed || !queued.empty(); }), !is_destroyed) {
      const auto transfer = queued.front();
      queued.pop_front();
      lock.unlock();
      std::this_thread::sleep_for(kLag);
      const int32_t state = carry(*transfer);
      lock.lock();
      if ((transfer->state = state) != kDone) return;
    }
  }

  Status submit(bool is_put, uint32_t size, const char* list, void** handle) {
    std::lock_guard lock(mutex);
    if (has_failed) return kFailed;
    if (size == 0 || !list || !handle || !stream.joinable()) return kBadParameter;
    const auto transfer = std::make_shared<Transfer>(is_put);
    const std::vector<Range> registered = memory.list();
    for (const char* each = list; each < list + 24 * size_t{size}; each += 24) {
      const Operation operation{field<uint64_t>(each, 0), field<uint64_t>(each, 8),
                                field<uint64_t>(each, 16)};
      if (!covers(imported, operation.remote, operation.size) ||
          !covers(registered, operation.local, operation.size)) {
        return kBadParameter;
      }
      insist(covers(reachable, operation.local, operation.size),
             "a client's region is used that was registered after Connect");
      transfer->operations.push_back(operation);
    }
    if (unpolled.size() == kMaxUnpolled || (unpolled.empty() && !take_stream())) return kExhausted;
    static std::atomic<uintptr_t> last_handle = 0;
    unpolled[*handle = reinterpret_cast<void*>(++last_handle)] = transfer;
    queued.push_back(transfer);
    changed.notify_all();
    return kOk;
  }

  int32_t query(void* handle) {
    std::lock_guard lock(mutex);
    const auto found = unpolled.find(handle);
    insist(found != unpolled.end(), "a transfer is polled after its end");
    Transfer& transfer = *found->second;
    const int32_t state = has_failed && transfer.state != kDone ? kTransferFailed : transfer.state;
    if (!std::exchange(transfer.was_polled, true) || state == kWaiting) return kWaiting;
    has_failed |= state == kTransferFailed;
    unpolled.erase(found);
    if (unpolled.empty()) return_stream();
    return state;
  }

  Status transfer_now(bool is_put, uint32_t size, const char* list, uint32_t milliseconds) {
    void* handle;
    if (const Status status = submit(is_put, size, list, &handle)) return status;
    for (const Patience goes_on = for_milliseconds(milliseconds); goes_on(); usleep(100)) {
      if (const int32_t state = query(handle)) return state == kDone ? kOk : kFailed;
    }
    std::lock_guard lock(mutex);
    has_failed = true;
    return kTimeout;
  }

  Nic local, remote;
  std::string host;
  uint32_t port;
  int socket = -1;
  std::mutex mutex, wire;
  std::condition_variable changed;
  Registry memory;
  std::vector<Range> reachable, imported;
  std::vector<uint64_t> listed;
  std::vector<char*> tags;
  std::map<void*, std::shared_ptr<Transfer>> unpolled;
  std::deque<std::shared_ptr<Transfer>> queued;
  bool has_failed = false;
  std::atomic<bool> is_destroyed = false;
  Clock::time_point destroyed_at;
  std::thread stream;
};

}  // namespace

extern "C" {

Status HixlCSClientCreate(const void* description, const void* config, void** handle) {
  STAND_IN_ENTER();
  if (!description || !config || !handle) return kBadParameter;
  insist_zero(description, 30, 128);
  const auto local = field<const char*>(description, 0),
             remote = field<const char*>(description, 8);
  const auto host = field<const char*>(description, 16);
  const auto port = field<uint32_t>(description, 24);
  if (!local || !remote || !host || port == 0 || port > 65535) return kBadParameter;
  if (const Status status = check_local(local) ?: join_pool(config, nullptr)) return status;
  std::signal(SIGPIPE, SIG_IGN);
  auto* client = new Client;
  client->local = read_endpoint(local);
  client->remote = read_endpoint(remote);
  client->host = host;
  client->port = port;
  *handle = adopt(client);
  return kOk;
}

Status HixlCSClientRegMem(void* handle, const char* tag, const void* memory, void** registration) {
  STAND_IN_ENTER();
  if (!handle) return kBadParameter;
  const Call<Client> client(handle);
  std::lock_guard lock(client->mutex);
  return client->memory.add(tag, memory, registration);
}

Status HixlCSClientUnregMem(void* handle, void* registration) {
  STAND_IN_ENTER();
  if (!handle) return kBadParameter;
  const Call<Client> client(handle);
  std::lock_guard lock(client->mutex);
  insist(!client->stream.joinable(), "a client's memory is unregistered while it is connected");
  return client->memory.remove(registration);
}

Status HixlCSClientConnect(void* handle, uint32_t milliseconds) {
  STAND_IN_ENTER();
  if (!handle) return kBadParameter;
  const Call<Client> client(handle);
  std::lock_guard lock(client->mutex);
  insist(client->socket < 0, "a client connects twice");
  if (const auto waits = client->cut()) {
    if (*waits) std::this_thread::sleep_for(1ms * milliseconds);
    return *waits ? kTimeout : kFailed;
  }
  if ((client->socket = open_socket(client->host, client->port, false)) < 0) return kFailed;
  const Patience goes_on = for_milliseconds(milliseconds);
  const Request hello{Request::kHello, 0, 0, client->remote, getpid()};
  if (const Status status = client->call(hello, nullptr, goes_on) ?: client->import(goes_on)) {
    return status;
  }
  client->reachable = client->memory.list();
  client->stream = std::thread(&Client::run, client.operator->());
  return kOk;
}

Status HixlCSClientGetRemoteMem(void* handle, void** list, char*** tags, uint32_t* size,
                                uint32_t milliseconds) {
  STAND_IN_ENTER();
  if (!handle || !list || !tags || !size) return kBadParameter;
  const Call<Client> client(handle);
  std::lock_guard lock(client->mutex);
  if (!client->stream.joinable()) return kFailed;
  if (const Status status = client->import(for_milliseconds(milliseconds))) return status;
  *list = client->listed.data();
  *tags = client->tags.data();
  *size = client->imported.size();
  return kOk;
}

Status HixlCSClientBatchPutAsync(void* handle, uint32_t size, const char* list, void** transfer) {
  STAND_IN_ENTER();
  return handle ? Call<Client>(handle)->submit(true, size, list, transfer) : kBadParameter;
}

Status HixlCSClientBatchGetAsync(void* handle, uint32_t size, const char* list, void** transfer) {
  STAND_IN_ENTER();
  return handle ? Call<Client>(handle)->submit(false, size, list, transfer) : kBadParameter;
}

Status HixlCSClientBatchPutSync(void* handle, uint32_t size, const char* list, uint32_t limit) {
  STAND_IN_ENTER();
  return handle ? Call<Client>(handle)->transfer_now(true, size, list, limit) : kBadParameter;
}

Status HixlCSClientBatchGetSync(void* handle, uint32_t size, const char* list, uint32_t limit) {
  STAND_IN_ENTER();
  return handle ? Call<Client>(handle)->transfer_now(false, size, list, limit) : kBadParameter;
}

Status HixlCSClientQueryCompleteStatus(void* handle, void* transfer, int32_t* state) {
  STAND_IN_ENTER();
  if (!handle || !transfer || !state) return kBadParameter;
  *state = Call<Client>(handle)->query(transfer);
  return kOk;
}

Status HixlCSClientDestroy(void* handle) {
  STAND_IN_ENTER();
  if (!handle) return kBadParameter;
  destroy(handle);
  return kOk;
}
}

}  // namespace stand_in
