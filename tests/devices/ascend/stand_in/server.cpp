// HIXL's server. A thread for each client plays the NIC, so the target calls nothing.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <list>
#include <random>
#include <thread>

#include "hixl.h"

namespace stand_in {
namespace {

bool has_closed(int socket) {
  pollfd watched{socket, POLLRDHUP, 0};
  return poll(&watched, 1, 0) > 0;
}

bool is_frozen(int pid) {
  std::string status;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), status);
  return status.find(") T ") != status.npos;
}

// A name in the abstract namespace stands for a port on a NIC. -1 if it is taken.
int take_port(const Nic& nic, int port) {
  sockaddr_un name{AF_UNIX, {}};
  std::snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "stand-in/%s/%d", nic.address, port);
  const int made = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (bind(made, reinterpret_cast<sockaddr*>(&name), sizeof name) == 0) return made;
  close(made);
  return -1;
}

struct Server final : Object {
  struct Peer {
    int socket;
    int pid = 0;
    std::vector<Range> reachable = {};
    std::thread thread = {};
  };

  ~Server() override {
    shutdown(listener, SHUT_RDWR);
    if (acceptor.joinable()) acceptor.join();
    for (Peer& peer : peers) drop(peer);
    for (const int each : sockets) close(each);
  }

  static void drop(Peer& peer) {
    shutdown(peer.socket, SHUT_RDWR);
    peer.thread.join();
    close(peer.socket);
  }

  // Nothing can make a frozen client disconnect, so only destroying the server is allowed then.
  bool has_clients(bool counts_frozen) {
    std::lock_guard lock(mutex);
    return std::ranges::any_of(peers, [&](const Peer& peer) {
      return peer.pid && !has_closed(peer.socket) && (counts_frozen || !is_frozen(peer.pid));
    });
  }

  void accept_all() {
    for (int socket; (socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      std::list<Peer> ended;
      std::unique_lock lock(mutex);
      while (!peers.empty() && has_closed(peers.front().socket)) {
        ended.splice(ended.end(), peers, peers.begin());
      }
      Peer& peer = peers.emplace_back(socket);
      peer.thread = std::thread([this, &peer] { serve(peer); });
      lock.unlock();
      for (Peer& each : ended) drop(each);
    }
  }

  void serve(Peer& peer) {
    std::vector<char> bytes;
    for (Request request; read_all(peer.socket, &request, sizeof request);) {
      bytes.resize(request.kind >= Request::kPut ? request.size : 0);
      if (request.kind == Request::kPut && !read_all(peer.socket, bytes.data(), bytes.size()))
        break;
      const Status status = answer(peer, request, bytes);
      write_all(peer.socket, &status, sizeof status);
      if (status == kOk && request.kind != Request::kPut) {
        write_all(peer.socket, bytes.data(), bytes.size());
      }
    }
  }

  Status answer(Peer& peer, const Request& request, std::vector<char>& bytes) {
    std::lock_guard lock(mutex);
    if (has_closed(peer.socket)) return kFailed;
    if (request.kind == Request::kHello) {
      if (std::ranges::find(nics, request.wanted) == nics.end()) return kBadParameter;
      peer.pid = request.pid;
      peer.reachable = memory.list();
    } else if (request.kind == Request::kList) {
      std::vector<Range> ranges = memory.list();
      ranges.push_back({0, 8, 8, "_hixl_builtin_dev_trans_flag"});
      std::ranges::shuffle(ranges, std::random_device());
      const uint64_t size = ranges.size() * sizeof(Range);
      bytes.resize(sizeof size + size);
      std::memcpy(bytes.data(), &size, sizeof size);
      std::memcpy(bytes.data() + sizeof size, ranges.data(), size);
    } else {
      insist(covers(peer.reachable, request.address, request.size),
             "a server's region is used that was registered after Connect");
      for (uint64_t done = 0; done < request.size;) {
        const auto [own, size] = locate(request.address + done, request.size - done);
        char* const wire = bytes.data() + done;
        request.kind == Request::kPut ? std::memcpy(own, wire, size) : std::memcpy(wire, own, size);
        done += size;
      }
    }
    return kOk;
  }

  std::string host;
  uint32_t port;
  std::vector<Nic> nics;
  std::vector<int> sockets;
  int listener = -1;
  std::thread acceptor;
  std::mutex mutex;
  Registry memory;
  std::list<Peer> peers;
};

}  // namespace

extern "C" {

Status HixlCSServerCreate(const void* description, const void* config, void** handle) {
  STAND_IN_ENTER();
  if (!description || !config || !handle) return kBadParameter;
  insist_zero(description, 24, 128);
  const auto endpoints = field<const char*>(description, 0),
             host = field<const char*>(description, 8);
  const auto port = field<uint32_t>(description, 16), nics = field<uint32_t>(description, 20);
  if (!endpoints || !host || port > 65535 || nics == 0) return kBadParameter;
  int nic_port;
  if (const Status status = join_pool(config, &nic_port)) return status;
  auto* server = new Server;
  server->host = host;
  server->port = port;
  *handle = adopt(server);
  for (const char* endpoint = endpoints; endpoint < endpoints + 160 * nics; endpoint += 160) {
    server->nics.push_back(read_endpoint(endpoint));
    server->sockets.push_back(take_port(server->nics.back(), nic_port));
    if (const Status status = check_local(endpoint) ?: server->sockets.back() < 0 ? kFailed : kOk) {
      destroy(*handle);
      return status;
    }
  }
  return kOk;
}

Status HixlCSServerRegMem(void* handle, const char* tag, const void* memory, void** registration) {
  STAND_IN_ENTER();
  if (!handle) return kBadParameter;
  const Call<Server> server(handle);
  std::lock_guard lock(server->mutex);
  return server->memory.add(tag, memory, registration);
}

Status HixlCSServerListen(void* handle, uint32_t) {
  STAND_IN_ENTER();
  if (!handle) return kBadParameter;
  const Call<Server> server(handle);
  if (server->listener >= 0 || server->port == 0) return kFailed;
  if ((server->listener = open_socket(server->host, server->port, true)) < 0) return kFailed;
  server->sockets.push_back(server->listener);
  server->acceptor = std::thread(&Server::accept_all, server.operator->());
  return kOk;
}

Status HixlCSServerUnregMem(void* handle, void* registration) {
  STAND_IN_ENTER();
  if (!handle) return kBadParameter;
  const Call<Server> server(handle);
  insist(!server->has_clients(true), "memory is unregistered while a client is connected");
  std::lock_guard lock(server->mutex);
  return server->memory.remove(registration);
}

Status HixlCSServerDestroy(void* handle) {
  STAND_IN_ENTER();
  if (!handle) return kBadParameter;
  insist(!Call<Server>(handle)->has_clients(false),
         "a server is destroyed with a client connected");
  destroy(handle);
  return kOk;
}
}

}  // namespace stand_in
