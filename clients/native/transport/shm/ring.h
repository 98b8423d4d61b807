// A one-way byte stream through shared memory, for one writer and one reader.
//
// The reader polls the next slot. A slot is one cache line that holds its own ready stamp and up
// to 56 bytes, so a small frame costs one cache miss. A longer record lies in the bulk area, and
// its slot gives only the length.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "transport/sink.h"

namespace ranklink {

struct Ring {
  static constexpr size_t kLine = 64;
  static constexpr size_t kSlots = 256;
  static constexpr size_t kInlineBytes = 56;
  static constexpr size_t kBulkBytes = 256 << 10;
  // Small enough that the reader copies one record out while the writer copies the next in.
  static constexpr size_t kRecordBytes = 32 << 10;

  struct alignas(kLine) Slot {
    std::atomic<uint32_t> stamp;  // The record's number, counting from 1.
    std::atomic<uint32_t> length;
    std::byte bytes[kInlineBytes];
  };

  Slot slots[kSlots];
  alignas(kLine) std::atomic<uint64_t> slots_read;
  std::atomic<uint64_t> bulk_read;
  alignas(kLine) std::byte bulk[kBulkBytes];
};

class RingWriter {
 public:
  explicit RingWriter(Ring& ring) : ring_(ring) {}
  size_t write(std::span<const Buffer> pieces);
  bool has_room();

 private:
  size_t bulk_room() const { return Ring::kBulkBytes - (bulk_written_ - bulk_read_); }
  bool seems_to_have_room() const;

  Ring& ring_;
  uint64_t slots_written_ = 0;
  uint64_t bulk_written_ = 0;
  // The reader's counters as last seen: its cache line is touched only when the ring seems full.
  uint64_t slots_read_ = 0;
  uint64_t bulk_read_ = 0;
};

class RingReader {
 public:
  explicit RingReader(Ring& ring) : ring_(ring) {}
  size_t read(Sink& sink, size_t size);
  bool has_data() const;
  // Whether enough has been freed, since the last call, to be worth waking a blocked writer.
  bool take_freed();

 private:
  void open_record();
  void close_record();

  Ring& ring_;
  uint64_t slots_read_ = 0;
  uint64_t bulk_read_ = 0;
  std::span<const std::byte> record_;
  size_t record_bulk_ = 0;
  bool freed_ = false;
};

}  // namespace ranklink
