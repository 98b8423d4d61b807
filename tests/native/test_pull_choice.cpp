#include <doctest/doctest.h>

#include "protocol/pull_choice.h"

namespace ranklink::test {
namespace {

// Returns how many of the messages were pulled.
int count_pulls(PullChoice& choice, const PullChoice::Kind& kind, int messages, Duration pulled,
                Duration as_frames) {
  int pulls = 0;
  for (int offer = 0; offer < messages; ++offer) {
    const bool is_pulled = choice.begin(kind, offer, {});
    choice.end(offer, 1 << 20, Time(is_pulled ? pulled : as_frames));
    pulls += is_pulled;
  }
  return pulls;
}

TEST_CASE("each kind of message mostly goes the quicker way, and changes when that does") {
  PullChoice choice;
  const PullChoice::Kind plain{20}, reduced{20, true, true};
  CHECK(count_pulls(choice, plain, 1000, 100us, 150us) > 950);
  CHECK(count_pulls(choice, reduced, 1000, 150us, 100us) < 50);
  CHECK(count_pulls(choice, plain, 1000, 300us, 150us) < 100);
}

TEST_CASE("one delayed message does not change the way") {
  PullChoice choice;
  count_pulls(choice, {20}, 10, 100us, 150us);
  CHECK(count_pulls(choice, {20}, 1, 1s, 1s) == 1);
  CHECK(count_pulls(choice, {20}, 10, 100us, 150us) == 10);
}

}  // namespace
}  // namespace ranklink::test
