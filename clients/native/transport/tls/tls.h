#pragma once

#include <optional>

#include "base/failure.h"
#include "transport/tls/session.h"
#include "transport/transport.h"

namespace ranklink {

// Encrypts another transport's stream. It takes no bytes until read() or shake_hands() has finished
// the handshake. If the ciphertext was altered, read() throws kHangup.
class TlsStream final : public Transport {
 public:
  TlsStream(std::unique_ptr<Transport> connection, const TlsKey& key, bool is_server);

  // Whether the handshake is over. Throws as read() does.
  bool shake_hands();
  // Whether the peer has sent only a part of its handshake, or of a record.
  bool awaits_rest() const;

  size_t write(std::span<const Buffer> pieces) override;
  size_t read(Sink& sink, size_t size) override;
  bool delivered() override { return flush() && connection_->delivered(); }
  Silence silence() override;

  int fd() const override { return connection_->fd(); }
  void on_event() override;
  uint32_t start_polling() override { return connection_->start_polling(); }
  uint32_t stop_polling(bool writing) override;
  bool is_armed() const override { return !is_blocked_ && connection_->is_armed(); }

  size_t eager_limit() const override { return connection_->eager_limit(); }

 private:
  using Record = std::array<std::byte, TlsSession::kRecordBytes>;

  template <class Step>
  auto failing_for_good(Step step);
  bool flush();
  bool fetch();
  size_t decrypt(Buffer into);
  void mark_end_of_burst();

  std::unique_ptr<Transport> connection_;
  TlsSession session_;
  std::optional<Failure> failure_;
  bool has_heard_peer_ = false;
  bool is_blocked_ = false;  // The connection has not taken all of the ciphertext.
  bool is_emptied_ = false;  // The last read of the connection was short.

  std::unique_ptr<Record> stage_{new Record};
  std::span<std::byte> staged_;  // Plaintext that has not been asked for yet.

  // These two say what has happened since the last call of silence().
  bool has_written_ = false;
  bool has_fetched_ = false;
  bool is_in_burst_ = false;
  Time moved_at_ = {};
};

}  // namespace ranklink
