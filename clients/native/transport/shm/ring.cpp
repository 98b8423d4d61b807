#include "transport/shm/ring.h"

#include <algorithm>
#include <utility>

#include "base/failure.h"

namespace ranklink {
namespace {

size_t whole_lines(size_t bytes) { return (bytes + Ring::kLine - 1) / Ring::kLine * Ring::kLine; }

}  // namespace

bool RingWriter::seems_to_have_room() const {
  return slots_written_ - slots_read_ < Ring::kSlots && bulk_room() > 0;
}

bool RingWriter::has_room() {
  if (seems_to_have_room()) return true;
  slots_read_ = ring_.slots_read.load(std::memory_order_acquire);
  bulk_read_ = ring_.bulk_read.load(std::memory_order_acquire);
  require(slots_written_ - slots_read_ <= Ring::kSlots &&
              bulk_written_ - bulk_read_ <= Ring::kBulkBytes && bulk_read_ % Ring::kLine == 0,
          "a ring's read counters are impossible");
  return seems_to_have_room();
}

size_t RingWriter::write(std::span<const Buffer> pieces) {
  size_t total = 0;
  for (const Buffer& piece : pieces) total += piece.size;
  Source source(pieces);
  size_t left = total;
  while (left > 0 && has_room()) {
    Ring::Slot& slot = ring_.slots[slots_written_ % Ring::kSlots];
    size_t length = left;
    if (left <= Ring::kInlineBytes) {
      source.copy_to(host_buffer(slot.bytes, length));
    } else {
      // Room comes in whole lines, so this is always too long to be taken for an inline record.
      const size_t at = bulk_written_ % Ring::kBulkBytes;
      length = std::min({left, Ring::kRecordBytes, bulk_room(), Ring::kBulkBytes - at});
      source.copy_to(host_buffer(ring_.bulk + at, length));
      bulk_written_ += whole_lines(length);
    }
    slot.length.store(length, std::memory_order_relaxed);
    slot.stamp.store(static_cast<uint32_t>(++slots_written_), std::memory_order_release);
    left -= length;
  }
  return total - left;
}

bool RingReader::has_data() const {
  return ring_.slots[slots_read_ % Ring::kSlots].stamp.load(std::memory_order_acquire) ==
         static_cast<uint32_t>(slots_read_ + 1);
}

size_t RingReader::read(Sink& sink, size_t size) {
  if (record_.empty()) {
    if (!has_data()) return 0;
    open_record();
  }
  size = std::min(size, record_.size());
  sink.take(host_buffer(record_.data(), size));
  record_ = record_.subspan(size);
  if (record_.empty()) close_record();
  return size;
}

void RingReader::open_record() {
  const Ring::Slot& slot = ring_.slots[slots_read_ % Ring::kSlots];
  const size_t length = slot.length.load(std::memory_order_relaxed);
  const size_t at = bulk_read_ % Ring::kBulkBytes;
  require(length > 0 && fits(at, length, Ring::kBulkBytes), "a ring record has a bad length");
  const bool is_inline = length <= Ring::kInlineBytes;
  record_ = {is_inline ? slot.bytes : ring_.bulk + at, length};
  record_bulk_ = is_inline ? 0 : whole_lines(length);
}

void RingReader::close_record() {
  ++slots_read_;
  bulk_read_ += record_bulk_;
  ring_.bulk_read.store(bulk_read_, std::memory_order_release);
  ring_.slots_read.store(slots_read_, std::memory_order_release);
  // A writer blocks only on a full ring, and emptying a full ring meets one of these conditions.
  freed_ |= record_bulk_ > 0 || slots_read_ % (Ring::kSlots / 8) == 0;
}

bool RingReader::take_freed() { return std::exchange(freed_, false); }

}  // namespace ranklink
