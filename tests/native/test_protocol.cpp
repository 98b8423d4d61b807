#include <doctest/doctest.h>

#include "fuzz_frames.h"
#include "memory_transport.h"

namespace ranklink::test {
namespace {

constexpr size_t kEager = MemoryTransport::kEagerLimit,
                 kRendezvous = MemoryTransport::kEagerLimit + 1;

// Returns whether there was more to do after that many bytes.
bool advance_by(End& one, End& other, size_t bytes) {
  for (; bytes > 0; --bytes) {
    if (!step(one, other, 1)) return false;
  }
  return true;
}

TEST_CASE("a receive that is cancelled at any byte leaves its message for the next") {
  for (const size_t size : {size_t{0}, kEager, kRendezvous}) {
    for (size_t bytes = 0, is_early = true; is_early; ++bytes) {
      CAPTURE(size);
      CAPTURE(bytes);
      End sender(0), receiver(1);
      Bytes sent = pattern(size, 1), given_up[2] = {Bytes(size), Bytes(size)}, got(size);
      const RequestPtr send = sender.post(Op::kSend, sent);
      // The second one waits for a message that is on its way to a substitute.
      for (Bytes& buffer : given_up) {
        const RequestPtr receive = receiver.post(Op::kRecv, buffer);
        is_early &= advance_by(sender, receiver, &buffer == given_up ? bytes : 3);
        receiver.undo(receive);
        REQUIRE(receive->done());
        std::ranges::fill(buffer, std::byte{0});
      }
      const RequestPtr receive = receiver.post(Op::kRecv, got);
      settle(sender, receiver);
      REQUIRE((has_succeeded(send) && has_succeeded(receive) && got == sent));
      REQUIRE((given_up[0] == Bytes(size) && given_up[1] == Bytes(size)));
    }
  }
}

TEST_CASE("a send that is cancelled at any byte goes on from a copy") {
  for (const size_t size : {kEager, kRendezvous}) {
    for (size_t bytes = 0;; ++bytes) {
      CAPTURE(size);
      CAPTURE(bytes);
      End sender(0), receiver(1);
      sender.transport.room = 1;
      Bytes sent = pattern(size, 1), got(size);
      const RequestPtr send = sender.post(Op::kSend, sent), receive = receiver.post(Op::kRecv, got);
      advance_by(sender, receiver, bytes);
      if (send->done()) break;
      const bool is_withdrawn = sender.protocol.withdraw(send, kGivenUp);
      if (!is_withdrawn) sender.protocol.sender().cancel(send, kGivenUp);
      std::ranges::fill(sent, std::byte{0});
      settle(sender, receiver);
      REQUIRE(has_failed(send, Code::kStale));
      REQUIRE((is_withdrawn ? !receive->done() : got == pattern(size, 1)));
      REQUIRE_FALSE(sender.protocol.is_sending());
    }
  }
}

TEST_CASE("a subgroup that is closed at any byte ends every send and receive") {
  for (size_t bytes = 0, is_early = true; is_early; ++bytes) {
    CAPTURE(bytes);
    End closer(0), other(1);
    Bytes small(kEager), large(kRendezvous), inbox(kEager);
    const RequestPtr requests[] = {
        other.post(Op::kSend, small, kSubgroup), other.post(Op::kSend, large, kSubgroup),
        other.post(Op::kRecv, inbox, kSubgroup), closer.post(Op::kSend, large, kSubgroup, 1)};
    is_early = advance_by(closer, other, bytes);
    closer.close_subgroup();
    settle(closer, other);
    REQUIRE((has_failed(requests[1], Code::kStale) && has_failed(requests[2], Code::kStale)));
    REQUIRE_FALSE(requests[3]->done());
    other.close_subgroup();
    settle(closer, other);
    for (const RequestPtr& request : requests) REQUIRE(request->done());
    REQUIRE_FALSE((closer.protocol.is_sending() || other.protocol.is_sending()));
  }
}

TEST_CASE(
    "a subgroup's mismatch breaks the default channel only if the peer cannot refuse offers") {
  for (const bool refuses : {true, false}) {
    End sender(0, refuses), receiver(1);
    Bytes sent(kRendezvous), inbox(kRendezvous + 1);
    const RequestPtr send = sender.post(Op::kSend, sent, kSubgroup),
                     receive = receiver.post(Op::kRecv, inbox, kSubgroup);
    if (refuses) {
      settle(sender, receiver);
      CHECK(has_failed(send, Code::kMismatch));
    } else {
      CHECK_THROWS_AS(settle(sender, receiver), Failure);
    }
    CHECK(has_failed(receive, Code::kMismatch));
  }
}

TEST_CASE("a get is not overtaken by a put, and sees the one before") {
  End initiator(0), target(1);
  Bytes region(8), first = pattern(8, 1), second = pattern(8, 2), got(8);
  target.protocol.local_memory().grant(1, {buffer_of(region)});
  initiator.post(Op::kPut, first, 0, 1);
  initiator.post(Op::kGet, got, 0, 1);
  initiator.post(Op::kPut, second, 0, 1);
  settle(initiator, target);
  CHECK((got == first && region == second));
}

TEST_CASE("the fuzzer's target takes a real stream, and damaged copies of it") {
  const std::string stream = sample_stream();
  CHECK(read_stream(stream) == std::nullopt);
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string damaged = stream;
    damaged[random() % damaged.size()] = static_cast<char>(random() % 20);
    refused += read_stream(damaged).has_value();
  }
  CHECK(refused > 100);
}

}  // namespace
}  // namespace ranklink::test
