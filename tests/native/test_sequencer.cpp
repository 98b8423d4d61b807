#include <doctest/doctest.h>

#include "base/dtype.h"
#include "collective/sequencer.h"
#include "job.h"

namespace ranklink::test {
namespace {

constexpr int kRanks = 3;
constexpr uint16_t kInt64 = make_dtype(TypeCode::kInt, 8);

// One rank's part in a sum, for which each rank sends all of its input to every other.
struct Sum {
  Sum(int rank, size_t count) : rank(rank), input(count, rank + 1), output(count) {}

  RequestPtr post(Sequencer& sequencer, bool has_caller = true, Time deadline = Time::max()) {
    const uint64_t bytes = input.size() * sizeof input[0];
    const AreaOffset in{Area::kInput, 0}, out{Area::kOutput, 0};
    std::vector<Step> steps{{Step::Kind::kCopy, Step::After::kNothing, 0, bytes, out, in}};
    for (const auto kind : {Step::Kind::kSend, Step::Kind::kReduce}) {
      for (int ahead = 1; ahead < kRanks; ++ahead) {
        steps.push_back({kind, Step::After::kReceives, (rank + ahead) % kRanks, bytes, out,
                         kind == Step::Kind::kSend ? in : out});
      }
    }
    const Task task{
        .program = std::make_shared<Program>(Program{{{steps, 1, 0}}}),
        .signature = Signature::of(Operation::kAllReduce, ReduceOp::kSum, 0, 0, kInt64, bytes / 8),
        .input = {host_buffer(input.data(), bytes)},
        .output = {host_buffer(output.data(), bytes)},
        .dtype = kInt64,
        .kernel = find_kernel(ReduceOp::kSum, kInt64)};
    const RequestPtr request = make_request(Op::kCollective, kAnySource);
    sequencer.post({request, task, nullptr, Clock::now(), deadline, has_caller});
    if (!has_caller) sequencer.hand_over();
    return request;
  }

  bool is_right() const { return output == std::vector<int64_t>(input.size(), 1 + 2 + 3); }

  int rank;
  std::vector<int64_t> input, output;
};

std::shared_ptr<Sequencer> join(Job& job, int rank, uint64_t context) {
  return std::make_shared<Sequencer>(job[rank], std::vector{0, 1, 2}, rank, context);
}

TEST_CASE("collectives end in order, whether a caller or the progress thread runs them") {
  for (const TransportKind over : {TransportKind::kShm, TransportKind::kStream}) {
    Job job(kRanks, over);
    Job::in_threads(kRanks, [&](int rank) {
      const auto sequencer = join(job, rank, 0);
      for (int round = 0; round < 8; ++round) {
        Sum first(rank, 40'000), second(rank, 1 + round);
        const RequestPtr unattended = first.post(*sequencer, /*has_caller=*/false);
        const bool has_caller = (round + rank) % 2;
        const RequestPtr last = second.post(*sequencer, has_caller);
        job[rank].hand_over();
        CHECK(job.finish(rank, last, has_caller ? sequencer.get() : nullptr));
        CHECK((has_succeeded(unattended) && first.is_right() && second.is_right()));
        CHECK_FALSE(sequencer->is_busy());
      }
    });
  }
}

TEST_CASE("a sequencer stops at its deadline or a neighbour's other signature, and fails nothing") {
  Job job(kRanks, TransportKind::kShm);
  Sum sums[] = {{0, 1}, {1, 2}, {2, 1}};
  const auto first = join(job, 0, 0), second = join(job, 1, 0), late = join(job, 2, kSubgroup);
  const RequestPtr requests[] = {sums[0].post(*first, false), sums[1].post(*second, false),
                                 sums[2].post(*late, false, Clock::now())};
  REQUIRE(
      Job::eventually([&] { return second->status().stop_reason && late->status().stop_reason; }));
  const Sequencer::StopReason differs = *second->status().stop_reason,
                              overdue = *late->status().stop_reason;
  CHECK(differs.peer == 0);
  CHECK(differs.theirs.value().detail == (uint64_t{kInt64} << 48 | 1));
  CHECK_FALSE((overdue.failure || overdue.theirs));
  for (const RequestPtr& request : requests) CHECK_FALSE(request->done());

  second->abort({Code::kMismatch});
  REQUIRE(Job::eventually([&] { return first->status().stop_reason.has_value(); }));
  CHECK(first->status().stop_reason->failure.value().code == Code::kMismatch);
  for (const auto& sequencer : {first, late}) sequencer->abort({Code::kMismatch});
  for (const RequestPtr& request : requests) CHECK(has_failed(request, Code::kMismatch));
  CHECK(has_failed(sums[0].post(*first), Code::kMismatch));
}

TEST_CASE("subgroups that are aborted or closed at any moment leave the default channels working") {
  for (const TransportKind over : {TransportKind::kShm, TransportKind::kStream}) {
    Job job(kRanks, over);
    Job::in_threads(kRanks, [&](int rank) {
      std::mt19937 random(rank);
      const auto whole = join(job, rank, 0);
      for (uint64_t round = 1; round <= 30; ++round) {
        const auto some = join(job, rank, round * kSubgroup);
        {
          Sum cancelled(rank, 100'000);
          const RequestPtr request = cancelled.post(*some);
          job[rank].wait(some.get(), *request, std::chrono::microseconds(random() % 4000));
          if (random() % 2) some->abort(kGivenUp);
          some->close(kGivenUp, {kGivenUp, /*breaks=*/random() % 2 == 0});
          CHECK((has_failed(request, Code::kStale) || cancelled.is_right()));
        }
        Sum sum(rank, round % 2 ? 1 : 40'000);
        CHECK((job.finish(rank, sum.post(*whole), whole.get()) && sum.is_right()));
      }
      Channel& channel = *job[rank].default_channel((rank + 1) % kRanks);
      CHECK(Job::eventually([&] { return !channel.is_sending(); }));
    });
  }
}

}  // namespace
}  // namespace ranklink::test
