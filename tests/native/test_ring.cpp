#include <doctest/doctest.h>

#include <thread>

#include "requests.h"
#include "transport/shm/ring.h"

namespace ranklink::test {
namespace {

size_t write_some(RingWriter& writer, std::byte* data, size_t size) {
  const Buffer pieces[] = {host_buffer(data, size / 3), host_buffer(data, size).after(size / 3)};
  return writer.write(pieces);
}

TEST_CASE("a ring carries a stream between two threads, however it is cut") {
  // Round the size of a slot, of a line, of a record and of the bulk area.
  constexpr size_t kSizes[] = {1, 3, 55, 56, 57, 64, 65, 1000, 32767, 32768, 32769, 300000};
  for (const size_t kinds : {size_t{4}, std::size(kSizes)}) {
    const auto ring = std::make_unique<Ring>();
    Bytes sent = pattern(kinds == 4 ? 100'000 : 8 << 20, 1), got(sent.size());
    const auto move_all = [&](unsigned seed, auto move) {
      std::mt19937 random(seed);
      for (size_t at = 0; at < sent.size();) {
        const size_t moved = move(at, std::min(kSizes[random() % kinds], sent.size() - at));
        if (moved == 0) std::this_thread::yield();
        at += moved;
      }
    };
    RingWriter writer(*ring);
    RingReader reader(*ring);
    std::jthread writing([&] {
      move_all(1, [&](size_t at, size_t size) { return write_some(writer, &sent[at], size); });
    });
    move_all(2, [&](size_t at, size_t size) {
      Sink sink(buffer_of(got).after(at));
      return reader.read(sink, size);
    });
    CHECK((got == sent));
    CHECK_FALSE(reader.has_data());
  }
}

TEST_CASE("a full ring takes nothing, and emptying it is worth a wake-up") {
  for (const size_t size : {Ring::kInlineBytes, Ring::kRecordBytes}) {
    const auto ring = std::make_unique<Ring>();
    RingWriter writer(*ring);
    RingReader reader(*ring);
    Bytes record(size);
    size_t total = 0;
    while (const size_t written = write_some(writer, record.data(), size)) total += written;
    CHECK(total == std::min(Ring::kSlots * size, Ring::kBulkBytes));
    CHECK_FALSE(writer.has_room());
    for (Sink nowhere; const size_t got = reader.read(nowhere, size);) total -= got;
    CHECK(total == 0);
    CHECK(reader.take_freed());
    CHECK(writer.has_room());
  }
}

TEST_CASE("a ring's impossible counters and lengths are refused") {
  const auto ring = std::make_unique<Ring>();
  RingWriter writer(*ring);
  Bytes all(Ring::kBulkBytes);
  write_some(writer, all.data(), all.size());
  ring->bulk_read = 2 * Ring::kBulkBytes;
  CHECK_THROWS_AS(writer.has_room(), Failure);
  ring->slots[0].length = Ring::kBulkBytes + 1;
  Sink nowhere;
  CHECK_THROWS_AS(RingReader(*ring).read(nowhere, 1), Failure);
}

}  // namespace
}  // namespace ranklink::test
