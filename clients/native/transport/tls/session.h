// One end of a TLS 1.3 connection, with no I/O: its owner carries the ciphertext.
#pragma once

#include <array>
#include <memory>

#include "base/buffer.h"
#include "transport/tls/openssl.h"

namespace ranklink {

using TlsKey = std::array<unsigned char, 32>;

// A method throws kHangup if the peer lacks the key, or if the ciphertext was altered. After that,
// only the output may be used.
class TlsSession {
 public:
  static constexpr size_t kRecordBytes = 16 << 10;

  // Throws kUnavailable.
  TlsSession(const TlsKey& key, bool is_server);
  TlsSession(const TlsSession&) = delete;

  // Ciphertext for the peer. There may be more once this has been sent.
  Buffer output();
  void on_sent(size_t size);
  // Where ciphertext from the peer goes. There is room whenever has_input() is false.
  Buffer input_room();
  void on_received(size_t size);
  bool has_input() const;
  // Whether a record has arrived only in part.
  bool is_in_record() const;

  // Goes on with the handshake. The rest may be called once this has returned true.
  bool shake_hands();
  bool is_established() const { return is_established_; }
  // Whether the output has room for encrypt() or update_key().
  bool has_room() const;
  // Makes one record, of 1 to kRecordBytes bytes.
  void encrypt(Buffer plaintext);
  // Moves on to the next key for sending. That takes a record, which has no data.
  void update_key();
  // Returns how many bytes it wrote, which are all from a record that has passed its check.
  size_t decrypt(Buffer into);

 private:
  static openssl::Context* context();
  static openssl::PskSession* make_psk(openssl::Ssl* ssl);
  void clear_errors() const;
  // Throws unless the call succeeded or only needs input. Returns whether it succeeded.
  bool check(int result) const;

  const openssl::Library& library_ = openssl::Library::get();
  const TlsKey key_;
  std::unique_ptr<openssl::Bio, int (*)(openssl::Bio*)> network_{nullptr, library_.BIO_free};
  std::unique_ptr<openssl::Ssl, void (*)(openssl::Ssl*)> ssl_{nullptr, library_.SSL_free};
  openssl::Bio* inner_ = nullptr;  // The other half of the pair, which ssl_ owns.
  bool is_established_ = false;
  uint32_t records_ = 0;  // Under the present key.
};

}  // namespace ranklink
