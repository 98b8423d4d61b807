#include <doctest/doctest.h>

#include "job.h"

namespace ranklink::test {
namespace {

// Eager, rendezvous, and large enough to be copied by two cores.
constexpr size_t kMessageSizes[] = {8, 3000, 300'000, 8, 1 << 20};

TEST_CASE(
    "threads that share a default channel cancel their receives, and each gets its messages in "
    "order") {
  constexpr int kTags = 2, kMessages = 60;
  for (const TransportKind over : {TransportKind::kShm, TransportKind::kStream}) {
    Job job(2, over);
    Job::in_threads(2 * kTags, [&](int thread) {
      const int rank = thread % 2, tag = thread / 2;
      std::mt19937 random(thread);
      for (int number = 0; number < kMessages; ++number) {
        Bytes sent = pattern(kMessageSizes[number % std::size(kMessageSizes)], number);
        if (rank == 0) {
          CHECK(job.call(0, transfer(Op::kSend, 1, sent, 0, tag)));
          continue;
        }
        const int source = tag == 0 ? 0 : kAnySource;
        for (int tries = random() % 4; tries > 0; --tries) {
          Bytes given_up(sent.size());
          const RequestPtr receive = job.post(1, transfer(Op::kRecv, source, given_up, 0, tag));
          job[1].wait(nullptr, *receive, std::chrono::microseconds(random() % 500));
          job[1].undo(nullptr, receive, kGivenUp);
        }
        Bytes got(sent.size());
        CHECK((job.call(1, transfer(Op::kRecv, source, got, 0, tag)) && got == sent));
      }
    });
  }
}

TEST_CASE("puts, gets and notifies go both ways until a region is revoked under them") {
  for (const TransportKind over : {TransportKind::kShm, TransportKind::kStream}) {
    Bytes regions[] = {Bytes(1 << 20), Bytes(1 << 20)};
    Job job(2, over);
    for (int rank : {0, 1})
      job[rank].default_channel(1 - rank)->grant(1, {buffer_of(regions[rank])});
    Job::in_threads(2, [&](int rank) {
      const int peer = 1 - rank;
      for (int number = 0; number < 30; ++number) {
        Bytes sent = pattern(kMessageSizes[number % std::size(kMessageSizes)], number);
        Bytes got(sent.size()), zeros(sent.size());
        job.post(rank, transfer(Op::kPut, peer, sent, 0, 1));
        job.post(rank, transfer(Op::kGet, peer, got, 0, 1));
        CHECK((job.call(rank, transfer(Op::kPut, peer, zeros, 0, 1)) && got == sent));
        CHECK(job.call(rank, on_slot(Op::kNotify, peer, 3)));
        CHECK(job.call(rank, on_slot(Op::kWait, peer, 3)));
      }
      if (rank == 1) {
        CHECK(Job::eventually([&] { return job[1].default_channel(0)->revoke(1); }));
        regions[1] = Bytes();
        return;
      }
      Bytes sent(1 << 20);
      RequestPtr put;
      while (job.call(0, put = transfer(Op::kPut, 1, sent, 0, 1))) {
      }
      CHECK(has_failed(put, Code::kStale));
    });
  }
}

TEST_CASE("a worker that stops ends every request, at both ends") {
  for (const TransportKind over : {TransportKind::kShm, TransportKind::kStream}) {
    Job job(2, over);
    Job::in_threads(3, [&](int thread) {
      if (thread == 2) {
        std::this_thread::sleep_for(20ms);
        return job[0].stop();
      }
      Bytes buffer(300'000);
      RequestPtr last;
      while (job.call(thread, last = transfer(thread ? Op::kRecv : Op::kSend, !thread, buffer))) {
      }
      CHECK(last->done());
    });
  }
}

// It is always idle, and its descriptor is of a kind that epoll refuses.
class Unwatchable final : public Transport {
 public:
  size_t write(std::span<const Buffer>) override { return 0; }
  size_t read(Sink&, size_t) override { return 0; }
  bool delivered() override { return true; }
  int fd() const override { return file_.get(); }
  uint32_t stop_polling(bool) override { return EPOLLIN; }
  size_t eager_limit() const override { return 0; }

 private:
  const Fd file_ = create_memfd("test", 1);
};

TEST_CASE("a channel that cannot be watched fails, and says why") {
  Job job(1, TransportKind::kShm);
  job[0].default_channel(1)->connect(std::make_unique<Unwatchable>());
  const RequestPtr wait = on_slot(Op::kWait, 1, 0);
  job.call(0, wait);
  REQUIRE(has_failed(wait, Code::kUnavailable));
  CHECK(wait->failure->text.starts_with("cannot watch a descriptor"));
}

TEST_CASE("a control socket's errors come out of the next read, and a full one is no error") {
  const PollingFlag polling_flag;
  const Fd memfd = create_memfd("test", sizeof(Segment));
  Sink nowhere;
  // A pipe is no socket, so every call on it fails.
  int ends[2];
  REQUIRE(pipe(ends) == 0);
  const auto writer = open_shm(memfd, Fd(ends[1]), 0, polling_flag, nullptr);
  const auto reader = open_shm(memfd, Fd(ends[0]), 1, polling_flag, nullptr);
  REQUIRE(reader->stop_polling(false) != 0);
  const Buffer piece = host_buffer(ends, 1);
  writer->write({&piece, 1});
  CHECK(writer->stop_polling(false) == 0);
  CHECK_THROWS_AS(writer->read(nowhere, 1), Failure);
  reader->on_event();
  CHECK(reader->read(nowhere, 1) == 1);
  CHECK_THROWS_AS(reader->read(nowhere, 1), Failure);

  auto sockets = socket_pair(SOCK_SEQPACKET);
  ControlSocket full(std::move(sockets.first));
  for (int count = 0; count < 10'000; ++count) full.send({.kind = ControlMessage::kDoorbell});
  CHECK_FALSE(full.has_failed());
}

}  // namespace
}  // namespace ranklink::test
