#include "protocol/outbox.h"

#include <algorithm>
#include <array>

namespace ranklink {
namespace {

// Bounds how long one flush holds the channel's lock.
constexpr size_t kFlushBytes = 2 << 20;
// A smaller payload is quicker to copy than to keep track of.
constexpr size_t kMinLentBytes = 16 << 10;

Buffer payload_of(const Outbox::Entry& entry) {
  return entry.borrowed.data ? entry.borrowed : host_buffer(entry.owned.data(), entry.owned.size());
}

void finish(const Outbox::Entry& entry) {
  if (entry.request) --entry.request->unwritten;
  if (entry.completes) entry.request->complete();
}

}  // namespace

void Outbox::admit(Entry& entry) {
  pushed_.store(pushed() + 1, std::memory_order_relaxed);
  if (entry.request) {
    ++entry.request->unwritten;
    if (entry.request->after) entry.after = entry.request->after;
  }
  answers_ += entry.answers;
  has_device_payloads_ |= entry.borrowed.is_on_device();
  awaits_device_ = false;
}

// Only the first payload may take pageable memory, so a channel needs little beyond the pool.
void Outbox::stage() {
  Copier& copier = state_.device->copier();
  uint64_t ahead = 0;
  for (Entry& entry : entries_) {
    if (ahead >= kMaxStagedBytes) return;
    const uint64_t size = entry.borrowed.size;
    if (entry.borrowed.is_on_device()) {
      const bool is_first = ahead == 0 && lent_.empty();
      const auto chunk = is_first ? copier.pool().take(size) : copier.pool().try_take(size);
      if (!chunk) return;
      entry.after = copier.download(*chunk, entry.borrowed);
      entry.borrowed = chunk->buffer;
    }
    ahead += size;
  }
  has_device_payloads_ = false;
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
  if (!state_.healing) return !empty() && write(transport);
  const bool settled = settle();
  const bool wrote = !empty() && write(transport);
  return state_.healing->flush() || wrote || settled;
}

// A send that could have been eager must not wait for the peer.
bool Outbox::is_lent(const Entry& entry) const {
  if (!state_.healing || !entry.borrowed.data || entry.frame.kind == Kind::kMessage) return false;
  if (entry.frame.kind != Kind::kData) return entry.frame.payload >= kMinLentBytes;
  return entry.request->size() > state_.transport->eager_limit();
}

bool Outbox::write(Transport& transport) {
  if (has_device_payloads_) [[unlikely]]
    stage();
  std::array<Buffer, kMaxPieces> pieces;
  LentPieces lent;
  size_t count = 0;
  size_t bytes = 0;
  size_t skip = front_written_;
  const auto add = [&](const Buffer& piece) {
    const size_t skipped = std::min(skip, piece.size);
    skip -= skipped;
    if (piece.size == skipped) return;
    pieces[count++] = piece.after(skipped);
    bytes += piece.size - skipped;
  };
  for (const Entry& entry : entries_) {
    if (entry.borrowed.is_on_device()) break;
    if (entry.after && !state_.device->has_succeeded(*entry.after)) break;
    add(host_buffer(&entry.frame, sizeof(Frame)));
    add(payload_of(entry));
    if (is_lent(entry)) lent[count - 1] = true;
    if (count + 2 > kMaxPieces || bytes >= kFlushBytes) break;
  }
  if ((awaits_device_ = count == 0)) return false;
  const std::span<const Buffer> ready(pieces.data(), count);
  const size_t written =
      state_.healing ? state_.healing->write(ready, lent) : transport.write(ready);
  retire(written);
  return written > 0;
}

void Outbox::retire(size_t bytes) {
  front_written_ += bytes;
  while (!empty() && front_written_ >= sizeof(Frame) + entries_.front().frame.payload) {
    Entry& entry = entries_.front();
    front_written_ -= sizeof(Frame) + entry.frame.payload;
    retired_bytes_ += sizeof(Frame) + entry.frame.payload;
    answers_ -= entry.answers;
    is_lent(entry) ? lent_.push_back({std::move(entry), retired_bytes_}) : finish(entry);
    entries_.pop_front();
  }
}

bool Outbox::settle() {
  const size_t before = lent_.size();
  for (; !lent_.empty() && lent_.front().end <= state_.healing->returned(); lent_.pop_front()) {
    finish(lent_.front().entry);
  }
  return lent_.size() < before;
}

void Outbox::recall_all() {
  if (state_.healing) state_.healing->return_all();
  settle();
}

void Outbox::recall(uint64_t region) {
  const auto lies_in_it = [&](const Lent& lent) { return lent.entry.region == region; };
  if (std::ranges::any_of(lent_, lies_in_it)) recall_all();
}

void Outbox::abandon(const Failure& why) {
  settle();
  if (state_.healing) state_.healing->return_all();
  for (const Lent& lent : std::exchange(lent_, {})) {
    if (lent.entry.request) lent.entry.request->fail(why);
  }
  pool::Deque<Entry> kept;
  if (front_must_finish()) {
    const Entry& front = entries_.front();
    pool::String payload(front.frame.payload, 0);
    copy_bytes(host_buffer(payload.data(), payload.size()), payload_of(front));
    kept.push_back({.frame = front.frame, .owned = std::move(payload)});
  }
  for (const Entry& entry : std::exchange(entries_, std::move(kept))) {
    if (entry.request) entry.request->fail(why);
  }
  answers_ = 0;
  awaits_device_ = false;
}

void Outbox::replace(const Request& send, const RequestPtr& substitute) {
  substitute->unwritten = send.unwritten;
  for (Entry& entry : entries_) {
    if (entry.request.get() != &send) continue;
    entry.request = substitute;
    if (entry.borrowed.location != send.buffer().location) continue;  // It is staged already.
    const uint64_t offset = entry.borrowed.data - send.buffer().data;
    entry.borrowed = substitute->buffer().slice(offset, entry.borrowed.size);
    entry.after = substitute->after;
  }
  for (Lent& lent : lent_) {
    if (lent.entry.request.get() == &send) lent.entry.request = substitute;
  }
  recall_all();
}

bool Outbox::borrows(uint64_t region) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) { return entry.region == region; });
}

bool Outbox::has_lent_sends() const {
  return std::ranges::any_of(lent_, [](const Lent& lent) { return lent.entry.completes; });
}

}  // namespace ranklink
