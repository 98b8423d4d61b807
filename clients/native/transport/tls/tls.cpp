#include "transport/tls/tls.h"

namespace ranklink {
namespace {

// A smaller read is probably of a header, with more of its record to follow.
constexpr size_t kUnstagedPlaintext = 1024;

}  // namespace

TlsStream::TlsStream(std::unique_ptr<Transport> connection, const TlsKey& key, bool is_server)
    : connection_(std::move(connection)), session_(key, is_server) {
  session_.shake_hands();
  flush();
}

// OpenSSL forbids any use of a session that has failed.
template <class Step>
auto TlsStream::failing_for_good(Step step) {
  if (failure_) throw *failure_;
  try {
    return step();
  } catch (const Failure& why) {
    failure_ = why;
    flush();  // An alert tells the peer why.
    throw;
  }
}

bool TlsStream::shake_hands() {
  return failing_for_good([&] {
    while (!session_.is_established() && fetch()) {
      session_.shake_hands();
      flush();
    }
    return session_.is_established();
  });
}

bool TlsStream::awaits_rest() const {
  return session_.is_established() ? session_.is_in_record() : has_heard_peer_;
}

size_t TlsStream::write(std::span<const Buffer> pieces) {
  if (failure_ || !session_.is_established() || (is_blocked_ && !flush())) return 0;
  size_t total = 0;
  for (Source source(pieces); !source.empty() && (session_.has_room() || flush());) {
    // Short pieces are gathered, since a record costs more than a copy.
    Record gathered;
    Source ahead = source;
    Buffer record = ahead.next(gathered.size());
    if (record.size == gathered.size() || ahead.empty()) {
      source = ahead;
    } else {
      record = host_buffer(&gathered, source.copy_to(host_buffer(&gathered, gathered.size())));
    }
    if (record.size > 0) session_.encrypt(record);
    total += record.size;
  }
  has_written_ = true;
  flush();
  return total;
}

size_t TlsStream::read(Sink& sink, size_t size) {
  if (is_blocked_) flush();
  if (staged_.empty()) {
    if (!session_.is_established() && !shake_hands()) return 0;
    if (size >= kUnstagedPlaintext && sink.target()) {
      const size_t got = decrypt(host_buffer(sink.target(), size));
      sink.skip(got);
      return got;
    }
    staged_ = {stage_->data(), decrypt(host_buffer(stage_.get(), stage_->size()))};
  }
  size = std::min(size, staged_.size());
  sink.take(host_buffer(staged_.data(), size));
  staged_ = staged_.subspan(size);
  return size;
}

size_t TlsStream::decrypt(Buffer into) {
  return failing_for_good([&] {
    size_t got = 0;
    // After a short read, asking again at once would only delay the caller.
    if (!session_.has_input() && std::exchange(is_emptied_, false)) return got;
    while (got == 0 && (session_.has_input() || fetch())) got = session_.decrypt(into);
    return got;
  });
}

// Returns whether the connection has taken all of the ciphertext.
bool TlsStream::flush() {
  for (Buffer rest; (rest = session_.output()).size > 0;) {
    const size_t sent = connection_->write({&rest, 1});
    session_.on_sent(sent);
    if ((is_blocked_ = sent < rest.size)) return false;
  }
  return true;
}

bool TlsStream::fetch() {
  const Buffer room = session_.input_room();
  Sink sink(room);
  const size_t got = connection_->read(sink, room.size);
  session_.on_received(got);
  is_emptied_ = got > 0 && got < room.size;
  if (got > 0) has_fetched_ = has_heard_peer_ = true;
  return got > 0;
}

void TlsStream::on_event() {
  is_emptied_ = false;
  connection_->on_event();
}

uint32_t TlsStream::stop_polling(bool writing) {
  if (!staged_.empty() || session_.has_input()) return 0;
  return connection_->stop_polling(is_blocked_ || (writing && session_.is_established()));
}

// If bytes are taken out of the stream, only later ones fail a check. At the end of a burst there
// are none. So a record that stays unfinished counts as silence, and one more follows each burst.
Silence TlsStream::silence() {
  if (failure_) return {};
  mark_end_of_burst();
  const Time now = Clock::now();
  if (std::exchange(has_fetched_, false) || !awaits_rest()) moved_at_ = now;
  const Silence beneath = connection_->silence();
  return beneath.unanswered > 0 || moved_at_ == now ? beneath : Silence{now - moved_at_, 1};
}

void TlsStream::mark_end_of_burst() {
  if (std::exchange(has_written_, false)) {
    is_in_burst_ = true;
  } else if (flush() && std::exchange(is_in_burst_, false)) {
    session_.update_key();
    flush();
  }
}

}  // namespace ranklink
