#include <doctest/doctest.h>

#include "requests.h"
#include "transport/tcp/healing.h"

namespace ranklink::test {
namespace {

// One direction of a connection. A failure loses the bytes that are in it, as a failed check would.
struct Wire {
  std::string bytes;
  bool has_failed = false;
};

// It moves a random number of bytes in each call.
class ChoppyConnection final : public Transport {
 public:
  ChoppyConnection(std::shared_ptr<Wire> out, std::shared_ptr<Wire> in, std::mt19937& random)
      : out_(std::move(out)), in_(std::move(in)), random_(random) {}

  size_t write(std::span<const Buffer> pieces) override {
    std::string taken(out_->has_failed ? 0 : some(), 0);
    taken.resize(Source(pieces).copy_to(host_buffer(taken.data(), taken.size())));
    out_->bytes += taken;
    return taken.size();
  }

  size_t read(Sink& sink, size_t size) override {
    if (in_->has_failed) throw Failure{Code::kHangup, "it has failed"};
    size = std::min({size, in_->bytes.size(), some()});
    sink.take(host_buffer(in_->bytes.data(), size));
    in_->bytes.erase(0, size);
    return size;
  }

  bool delivered() override { return false; }
  int fd() const override { return -1; }
  uint32_t stop_polling(bool) override { return 0; }
  size_t eager_limit() const override { return 0; }

 private:
  size_t some() { return random_() % (random_() % 2 ? 20 : 3000); }

  const std::shared_ptr<Wire> out_, in_;
  std::mt19937& random_;
};

std::unique_ptr<Transport> healing_over(std::shared_ptr<Wire> out, std::shared_ptr<Wire> in,
                                        std::mt19937& random, bool is_first) {
  return open_healing(std::make_unique<ChoppyConnection>(out, in, random), is_first,
                      {[](const std::string&) {}, [] {}});
}

// It overwrites each byte of its buffer as soon as the transport allows that.
struct Talker {
  explicit Talker(unsigned seed) : buffer(pattern(20'000, seed)), got(buffer.size()) {}

  void step(std::mt19937& random) {
    Healing& healing = *transport->healing();
    // Every other stretch of 1,000 bytes is lent.
    const size_t size = std::min(1000 - written % 1000, buffer.size() - written);
    const bool is_lent = written / 1000 % 2;
    if (size > 0) {
      const Buffer piece = buffer_of(buffer).slice(written, size);
      const size_t taken = healing.write({&piece, 1}, LentPieces(is_lent));
      if (!is_lent) std::fill_n(piece.data, taken, std::byte{});
      written += taken;
    }
    if (random() % 50 == 0) healing.return_all();
    std::fill(buffer.begin() + returned, buffer.begin() + healing.returned(), std::byte{});
    returned = healing.returned();
    Sink sink(buffer_of(got).after(read));
    std::byte spare;
    if (read == got.size()) sink = Sink(host_buffer(&spare, 1));
    read += transport->read(sink, std::max<size_t>(got.size() - read, 1));
    healing.flush();
  }

  bool is_done() const { return read == got.size() && transport->delivered(); }

  std::unique_ptr<Transport> transport;
  Bytes buffer, got;
  size_t written = 0, returned = 0, read = 0;
};

TEST_CASE("a stream that heals carries each byte once, wherever its connections fail") {
  for (unsigned seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Talker ends[] = {Talker(1), Talker(2)};
    std::shared_ptr<Wire> wires[2];
    std::unique_ptr<Transport> successors[2];
    const auto connect = [&](bool is_first) {
      for (auto& wire : wires) wire = std::make_shared<Wire>();
      for (const int n : {0, 1}) {
        successors[n] = healing_over(wires[n], wires[1 - n], random, is_first);
      }
    };
    connect(true);
    for (const int n : {0, 1}) ends[n].transport = std::move(successors[n]);
    for (int steps = 0; !ends[0].is_done() || !ends[1].is_done(); ++steps) {
      REQUIRE(steps < 100'000);
      const int n = random() % 2;
      if (random() % 60 == 0) {
        for (const auto& wire : wires) wire->has_failed = true;
        connect(false);
      }
      // The ends take a new connection at different times, and may miss one.
      if (successors[n] && random() % 3 == 0) {
        ends[n].transport->healing()->take_connection(*std::exchange(successors[n], {})->healing());
      }
      ends[n].step(random);
    }
    CHECK((ends[0].got == pattern(20'000, 2)));
    CHECK((ends[1].got == pattern(20'000, 1)));
  }
}

TEST_CASE("a stream that heals refuses an acknowledgement of bytes that it has not sent") {
  std::mt19937 random(0);
  const auto in = std::make_shared<Wire>(std::string(8, 0) + '\1' + std::string(7, 0));
  const auto transport = healing_over(std::make_shared<Wire>(), in, random, true);
  const auto read_all = [&] {
    for (Sink nowhere; !in->bytes.empty();) transport->read(nowhere, 1);
  };
  CHECK_THROWS_AS(read_all(), Failure);
}

TEST_CASE("a stream that heals copies a bounded amount for a peer that acknowledges nothing") {
  std::mt19937 random(0);
  const auto transport =
      healing_over(std::make_shared<Wire>(), std::make_shared<Wire>(), random, false);
  Bytes bytes(256 << 10);
  const Buffer piece = buffer_of(bytes);
  size_t total = 0;
  for (int count = 0; count < 100; ++count) total += transport->write({&piece, 1});
  CHECK(total == 8 << 20);
}

}  // namespace
}  // namespace ranklink::test
