#include <doctest/doctest.h>

#include "protocol/matcher.h"
#include "requests.h"

namespace ranklink::test {
namespace {

RequestPtr receive_from(int source, uint64_t tag = 0, uint64_t context = 0) {
  Bytes none;
  return transfer(Op::kRecv, source, none, context, tag);
}

// A message's size stands for its number.
RequestPtr arrive(Matcher& matcher, int source, uint64_t number, uint64_t tag = 0,
                  uint64_t context = 0) {
  Message message{.source = source, .size = number};
  return matcher.claim_or_hold({context, tag}, message);
}

TEST_CASE("the matcher agrees with a search of two lists") {
  struct Sent {
    int source;
    uint64_t tag, number;
  };
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Matcher matcher;
    std::vector<Sent> held;
    std::vector<RequestPtr> waiting;
    std::vector<std::pair<RequestPtr, Sent>> matched;
    const auto fit = [](const Request& receive, const Sent& sent) {
      return receive.key == sent.tag && (receive.peer == kAnySource || receive.peer == sent.source);
    };
    const auto offer = [&](const Sent& sent, auto claim) {
      const auto first =
          std::ranges::find_if(waiting, [&](auto& each) { return fit(*each, sent); });
      REQUIRE(claim() == (first == waiting.end() ? nullptr : *first));
      if (first == waiting.end()) {
        held.insert(std::ranges::upper_bound(held, sent.number, {}, &Sent::number), sent);
      } else {
        matched.emplace_back(*first, sent);
        waiting.erase(first);
      }
    };
    for (uint64_t number = 0; number < 500; ++number) {
      const Sent next{int(random() % 3), random() % 2, number};
      const unsigned action = random() % 10;
      if (action < 4) {
        offer(next, [&] { return arrive(matcher, next.source, number, next.tag); });
      } else if (action < 8) {
        // The index for any source is built late, over what is held by then.
        const bool is_any = number > 10 * seed && random() % 3 == 0;
        const RequestPtr receive = receive_from(is_any ? kAnySource : next.source, next.tag);
        const auto first = std::ranges::find_if(held, [&](auto& s) { return fit(*receive, s); });
        const auto message = matcher.post(receive);
        REQUIRE(message.has_value() == (first != held.end()));
        if (!message) {
          waiting.push_back(receive);
          continue;
        }
        REQUIRE(message->size == first->number);
        REQUIRE(receive->peer == first->source);
        matched.emplace_back(receive, *first);
        held.erase(first);
      } else if (action == 8 && !waiting.empty()) {
        const auto chosen = waiting.begin() + random() % waiting.size();
        REQUIRE(matcher.withdraw(*chosen, kGivenUp));
        waiting.erase(chosen);
      } else if (!matched.empty()) {
        const auto chosen = matched.begin() + random() % matched.size();
        const auto undone = *chosen;
        matched.erase(chosen);
        REQUIRE_FALSE(matcher.withdraw(undone.first, kGivenUp));
        Message message{.source = undone.second.source, .size = undone.second.number};
        offer(undone.second, [&] { return matcher.claim_or_restore(*undone.first, message); });
      }
    }
  }
}

// A search through the other source's entries would take billions of steps.
TEST_CASE("two sources can share a tag for very many receives or messages") {
  constexpr uint64_t kEach = 50'000;
  for (const bool is_posted : {true, false}) {
    Matcher matcher;
    uint64_t matched = 0;
    const auto add = [&](int source, bool is_receive) {
      for (uint64_t number = 0; number < kEach; ++number) {
        matched += is_receive ? matcher.post(receive_from(source)).has_value()
                              : arrive(matcher, source, number) != nullptr;
      }
    };
    for (const int source : {1, 2}) add(source, is_posted);
    for (const int source : {2, 1}) add(source, !is_posted);
    CHECK(matched == 2 * kEach);
  }
}

TEST_CASE("a seal fails its source's receives in its context, once what is held is used up") {
  Matcher matcher;
  matcher.open(kSubgroup, {1, 2});
  arrive(matcher, 1, 7, /*tag=*/5, kSubgroup);
  const RequestPtr sealed = receive_from(1, 0, kSubgroup), other = receive_from(2, 0, kSubgroup),
                   any = receive_from(kAnySource, 0, kSubgroup), in_job = receive_from(1);
  for (const auto& receive : {sealed, other, any, in_job}) matcher.post(receive);

  matcher.seal(1, kSubgroup, kGivenUp);
  CHECK(has_failed(sealed, Code::kStale));
  CHECK_FALSE((other->done() || any->done() || in_job->done()));
  CHECK(matcher.post(receive_from(1, 5, kSubgroup)).value().size == 7);
  const RequestPtr late = receive_from(1, 5, kSubgroup);
  matcher.post(late);
  CHECK(has_failed(late, Code::kStale));

  matcher.seal(2, kEveryContext, {Code::kHangup});
  CHECK(has_failed(other, Code::kHangup));
  CHECK(has_failed(any, Code::kStale));
  CHECK_FALSE(in_job->done());
}

TEST_CASE("a receive in a closed context fails, also once the context is forgotten") {
  Matcher matcher;
  matcher.open(kSubgroup, {1});
  const RequestPtr before = receive_from(kAnySource, 0, kSubgroup),
                   after = receive_from(1, 0, kSubgroup);
  matcher.post(before);
  matcher.close(kSubgroup, {Code::kMismatch});
  matcher.forget(kSubgroup);
  matcher.post(after);
  CHECK(has_failed(before, Code::kMismatch));
  CHECK(has_failed(after, Code::kStale));
}

}  // namespace
}  // namespace ranklink::test
