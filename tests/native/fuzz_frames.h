// Gives a peer's bytes to a Protocol that has one of everything in flight.
#pragma once

#include <cstdlib>
#include <deque>

#include "memory_transport.h"

namespace ranklink::test {

// Rank 0. Each buffer is an allocation of its own, so that a sanitizer sees an overrun.
class Reader {
 public:
  static constexpr size_t kSmall = 8, kLarge = MemoryTransport::kEagerLimit + 8;
  static constexpr uint64_t kToken = 1;

  Reader() {
    end.protocol.local_memory().grant(kToken, {buffer_of(buffers_.emplace_back(kLarge))});
    for (const uint64_t context : {uint64_t{0}, kSubgroup}) {
      for (const size_t size : {kSmall, kLarge}) post(Op::kRecv, size, context, size);
      post(Op::kSend, kLarge, context, 0);
    }
    post(Op::kPut, kSmall, 0, kToken);
    post(Op::kGet, kSmall, 0, kToken);
    requests_.push_back(end.post(on_slot(Op::kWait, 1, 0)));
    end.protocol.transmit();
  }

  ~Reader() {
    end.protocol.fail(kGivenUp);
    for (const RequestPtr& request : requests_) {
      if (!request->done()) std::abort();
    }
  }

  // What a caller might do between two reads.
  void act(unsigned choice) {
    const uint64_t context = choice & 8 ? kSubgroup : 0;
    const size_t size = choice & 16 ? kLarge : kSmall, index = choice / 8 % requests_.size();
    const RequestPtr chosen = requests_[index];
    switch (choice % 8) {
      case 1:
        return post(Op::kRecv, size, context, size);
      case 2:
        return post(Op::kSend, size, context, 0);
      case 3:
        return give_up(chosen);
      case 4:
        if (!std::exchange(has_closed_, true)) end.close_subgroup();
        return;
      case 5:
        end.protocol.local_memory().revoke(kToken);
    }
  }

 private:
  void post(Op op, size_t size, uint64_t context, uint64_t key) {
    requests_.push_back(transfer(op, 1, buffers_.emplace_back(size), context, key));
    end.post(requests_.back());
  }

  // The buffer is freed, so that a sanitizer sees any later use.
  void give_up(const RequestPtr& request) {
    if (request->op == Op::kRecv) {
      end.undo(request);
    } else if (request->op != Op::kSend) {
      return;
    } else if (!request->done() && !end.protocol.withdraw(request, kGivenUp)) {
      end.protocol.sender().cancel(request, kGivenUp);
    }
    if (!request->done()) std::abort();
    request->failure = kGivenUp;
    for (Bytes& buffer : buffers_) {
      if (buffer.data() == request->buffer().data) buffer = Bytes();
    }
  }

  std::deque<Bytes> buffers_;
  std::vector<RequestPtr> requests_;
  bool has_closed_ = false;

 public:
  End end{0};
};

// The input is a series of pieces: a length, a choice for act(), and that many bytes of the stream.
// Returns why the channel has ended, if it has.
inline std::optional<Failure> read_stream(std::string_view input) {
  Reader reader;
  try {
    while (input.size() >= 2) {
      const std::string_view piece = input.substr(2, static_cast<uint8_t>(input[0]));
      reader.end.transport.arrived = piece;
      while (reader.end.protocol.receive()) reader.end.protocol.transmit();
      reader.act(static_cast<uint8_t>(input[1]));
      input.remove_prefix(2 + piece.size());
    }
  } catch (const Failure& why) {
    return why;
  } catch (const Protocol::PeerClosed& closed) {
    return closed.why;
  }
  return std::nullopt;
}

// What a sound peer sends to a Reader, as input for read_stream().
inline std::string sample_stream() {
  Reader reader;
  Bytes small(Reader::kSmall), large(Reader::kLarge);
  End peer(1);
  peer.protocol.local_memory().grant(Reader::kToken, {buffer_of(large)});
  peer.post(Op::kRecv, large);
  for (const uint64_t context : {uint64_t{0}, kSubgroup, uint64_t{0}}) {
    for (Bytes* buffer : {&small, &large}) peer.post(Op::kSend, *buffer, context, buffer->size());
  }
  peer.post(Op::kPut, small, 0, Reader::kToken);
  peer.post(Op::kGet, small, 0, Reader::kToken);
  peer.post(on_slot(Op::kNotify, 0, 0));
  std::string input;
  for (int round = 0; round < 2; ++round) {
    do {
      peer.protocol.transmit();
      // Pieces of half a header leave the fuzzer places to act in the middle of a frame.
      for (size_t at = 0; at < peer.transport.written.size(); at += sizeof(Frame) / 2) {
        const std::string piece = peer.transport.written.substr(at, sizeof(Frame) / 2);
        input += std::string{static_cast<char>(piece.size()), 0} + piece;
      }
      reader.end.transport.arrived += std::exchange(peer.transport.written, {});
      reader.end.protocol.receive();
      reader.end.protocol.transmit();
      peer.transport.arrived += std::exchange(reader.end.transport.written, {});
    } while (peer.protocol.receive() || peer.protocol.has_backlog());
    if (round == 0) peer.close_subgroup();
  }
  return input;
}

}  // namespace ranklink::test
