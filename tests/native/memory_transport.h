// A Protocol on a transport in memory, whose bytes arrive only as a test lets them.
#pragma once

#include <string>

#include "protocol/protocol.h"
#include "requests.h"

namespace ranklink::test {

class MemoryTransport final : public Transport {
 public:
  static constexpr size_t kEagerLimit = 64;

  size_t write(std::span<const Buffer> pieces) override {
    const size_t before = written.size();
    for (const Buffer& piece : pieces) {
      const size_t taken = std::min(piece.size, room - (written.size() - before));
      written.append(reinterpret_cast<const char*>(piece.host()), taken);
    }
    return written.size() - before;
  }

  size_t read(Sink& sink, size_t size) override {
    size = std::min(size, arrived.size());
    sink.take(host_buffer(arrived.data(), size));
    arrived.erase(0, size);
    return size;
  }

  bool delivered() override { return true; }
  int fd() const override { return -1; }
  uint32_t stop_polling(bool) override { return 0; }
  size_t eager_limit() const override { return kEagerLimit; }

  std::string written;
  std::string arrived;
  size_t room = SIZE_MAX;  // For each write.
};

// One of ranks 0 and 1, with kSubgroup open.
struct End {
  explicit End(int rank, bool refuses = true)
      : peer(1 - rank), protocol(rank, peer, matcher, /*is_default=*/refuses) {
    matcher->open(kSubgroup, {peer});
    matcher->open(collectives_of(kSubgroup), {});
    protocol.connect(transport);
  }
  ~End() { protocol.fail(kGivenUp); }

  RequestPtr post(const RequestPtr& request) {
    if (request->op != Op::kRecv) {
      protocol.post(request);
    } else if (auto message = matcher->post(request)) {
      protocol.receiver().deliver(request, *message);
    }
    return request;
  }

  RequestPtr post(Op op, Bytes& buffer, uint64_t context = 0, uint64_t key = 0) {
    return post(transfer(op, peer, buffer, context, key));
  }

  // Afterwards the receive has failed, and has left its message for the next.
  void undo(const RequestPtr& receive) {
    if (has_succeeded(receive)) return protocol.give_back(*receive);
    if (receive->done() || matcher->withdraw(receive, kGivenUp)) return;
    protocol.receiver().cancel(receive, kGivenUp);
  }

  void close_subgroup() {
    for (const uint64_t context : {collectives_of(kSubgroup), kSubgroup}) {
      matcher->close(context, group_is_closed());
      protocol.receiver().close_context(context, {kGivenUp, /*breaks=*/is_collective(context)});
      matcher->forget(context);
    }
  }

  const int peer;
  const std::shared_ptr<Matcher> matcher = std::make_shared<Matcher>();
  MemoryTransport transport;
  Protocol protocol;
};

// Moves at most that many bytes each way. Returns whether anything happened.
inline bool step(End& one, End& other, size_t bytes) {
  bool moved = false;
  for (const auto& [from, to] : {std::pair(&one, &other), std::pair(&other, &one)}) {
    moved |= from->protocol.transmit();
    to->transport.arrived += from->transport.written.substr(0, bytes);
    from->transport.written.erase(0, bytes);
    moved |= to->protocol.receive();
  }
  return moved;
}

inline void settle(End& one, End& other) {
  while (step(one, other, SIZE_MAX)) {
  }
}

}  // namespace ranklink::test
