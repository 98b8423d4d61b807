// Ranks in one process, with real default channels and progress threads.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <deque>
#include <thread>

#include "progress/worker.h"
#include "requests.h"
#include "transport/shm/shm.h"
#include "transport/tcp/tcp.h"

namespace ranklink::test {

enum class TransportKind { kShm, kStream };

inline std::pair<Fd, Fd> socket_pair(int type) {
  int ends[2];
  if (socketpair(AF_UNIX, type, 0, ends) != 0) throw system_failure("cannot make sockets");
  return {Fd(ends[0]), Fd(ends[1])};
}

class Job {
 public:
  Job(int size, TransportKind over) {
    for (int rank = 0; rank < size; ++rank) {
      workers_.emplace_back(rank);
      for (int lower = 0; lower < rank; ++lower) connect(lower, rank, over);
    }
  }

  Worker& operator[](int rank) { return workers_[rank]; }

  RequestPtr post(int rank, const RequestPtr& request) {
    workers_[rank].post(channel_of(rank, *request), request);
    return request;
  }

  // Returns whether it has succeeded.
  bool finish(int rank, const RequestPtr& request, Activity* own = nullptr) {
    for (const Time deadline = Clock::now() + kTimeout; Clock::now() < deadline;) {
      if (workers_[rank].wait(own, *request, 50ms)) break;
    }
    return has_succeeded(request);
  }

  bool call(int rank, const RequestPtr& request) {
    Channel* channel = channel_of(rank, *request);
    return finish(rank, post(rank, request), channel);
  }

  // Runs `body(n)` for each n below `count`, each on a thread of its own.
  static void in_threads(int count, auto body) {
    std::vector<std::jthread> threads;
    for (int number = 0; number < count; ++number) threads.emplace_back(body, number);
  }

  static bool eventually(auto condition) {
    for (const Time deadline = Clock::now() + kTimeout; Clock::now() < deadline;) {
      if (condition()) return true;
      std::this_thread::sleep_for(1ms);
    }
    return false;
  }

 private:
  static constexpr Duration kTimeout = 60s;

  Channel* channel_of(int rank, const Request& request) {
    return request.peer == kAnySource ? nullptr
                                      : workers_[rank].default_channel(request.peer).get();
  }

  void connect(int lower, int higher, TransportKind over) {
    auto sockets = socket_pair(over == TransportKind::kShm ? SOCK_SEQPACKET : SOCK_STREAM);
    const Fd memfd = create_memfd("test", sizeof(Segment));
    const auto open = [&](int rank, int peer, Fd socket) {
      Worker& worker = workers_[rank];
      worker.default_channel(peer)->connect(
          over == TransportKind::kShm
              ? open_shm(memfd, std::move(socket), rank > peer, worker.polling_flag(), nullptr)
              : open_tcp(std::move(socket)));
    };
    open(lower, higher, std::move(sockets.first));
    open(higher, lower, std::move(sockets.second));
  }

  std::deque<Worker> workers_;
};

}  // namespace ranklink::test
