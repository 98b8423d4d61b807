#include "protocol/outbox.h"

#include <algorithm>
#include <array>

namespace ranklink {
namespace {

constexpr size_t kMaxPieces = 1024;  // IOV_MAX
// Bounds how long one flush holds the channel's lock.
constexpr size_t kFlushBytes = 2 << 20;

const std::byte* payload_of(const Outbox::Entry& entry) {
  return entry.borrowed ? entry.borrowed : reinterpret_cast<const std::byte*>(entry.owned.data());
}

}  // namespace

void Outbox::admit(const Entry& entry) {
  if (entry.request) ++entry.request->unwritten;
  answers_ += entry.answers;
}

void Outbox::push(Entry entry) {
  admit(entry);
  entries_.push_back(std::move(entry));
}

bool Outbox::front_must_finish() const {
  return !empty() && (front_written_ > 0 || entries_.front().frame.kind == Kind::kHello);
}

void Outbox::push_ahead(Entry entry) {
  admit(entry);
  entries_.insert(entries_.begin() + front_must_finish(), std::move(entry));
}

bool Outbox::flush(Transport& transport) {
  if (empty()) return false;
  std::array<iovec, kMaxPieces> pieces;
  size_t count = 0;
  size_t bytes = 0;
  size_t skip = front_written_;
  const auto add = [&](const void* data, size_t size) {
    const size_t skipped = std::min(skip, size);
    skip -= skipped;
    if (size == skipped) return;
    pieces[count++] = {static_cast<char*>(const_cast<void*>(data)) + skipped, size - skipped};
    bytes += size - skipped;
  };
  for (const Entry& entry : entries_) {
    add(&entry.frame, sizeof(Frame));
    add(payload_of(entry), entry.frame.payload);
    if (count + 2 > kMaxPieces || bytes >= kFlushBytes) break;
  }
  const size_t written = transport.write({pieces.data(), count});
  retire(written);
  return written > 0;
}

void Outbox::retire(size_t bytes) {
  front_written_ += bytes;
  while (!empty() && front_written_ >= sizeof(Frame) + entries_.front().frame.payload) {
    Entry& entry = entries_.front();
    front_written_ -= sizeof(Frame) + entry.frame.payload;
    answers_ -= entry.answers;
    if (entry.request) --entry.request->unwritten;
    if (entry.completes) entry.request->complete();
    entries_.pop_front();
  }
}

void Outbox::abandon(const Failure& why) {
  pool::Deque<Entry> kept;
  if (front_must_finish()) {
    const Entry& front = entries_.front();
    const auto* payload = reinterpret_cast<const char*>(payload_of(front));
    kept.push_back({.frame = front.frame, .owned = {payload, front.frame.payload}});
  }
  for (const Entry& entry : std::exchange(entries_, std::move(kept))) {
    if (entry.request) entry.request->fail(why);
  }
  answers_ = 0;
}

void Outbox::replace(const Request& send, const RequestPtr& substitute) {
  substitute->unwritten = send.unwritten;
  for (Entry& entry : entries_) {
    if (entry.request.get() != &send) continue;
    entry.borrowed = substitute->whole.local + (entry.borrowed - send.whole.local);
    entry.request = substitute;
  }
}

bool Outbox::borrows(uint64_t region) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) { return entry.region == region; });
}

}  // namespace ranklink
