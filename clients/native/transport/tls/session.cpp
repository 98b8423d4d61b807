#include "transport/tls/session.h"

#include <algorithm>
#include <string_view>

#include "base/failure.h"

namespace ranklink {
namespace {

// With a suite that has another hash, OpenSSL would ignore the key.
constexpr char kSuite[] = "TLS_AES_128_GCM_SHA256";
constexpr unsigned char kSuiteId[] = {0x13, 0x01};
constexpr unsigned char kIdentity[] = {'r', 'a', 'n', 'k', 'l', 'i', 'n', 'k'};
// A record with its header and tag, and a key update.
constexpr size_t kRecordRoom = TlsSession::kRecordBytes + 64;
// In each direction. One system call moves this much, and it stays in the core's cache.
constexpr size_t kCiphertextBytes = 8 * kRecordRoom;
// RFC 8446 allows AES-GCM 2^24.5 records under one key, and OpenSSL does not count them.
constexpr uint32_t kRecordsPerKey = 1 << 20;
constexpr int kOwnerSlot = 0;

std::string openssl_reason() {
  const auto& library = openssl::Library::get();
  const char* reason = library.ERR_reason_error_string(library.ERR_peek_error());
  library.ERR_clear_error();
  return reason ? reason : "no reason is given";
}

void require_openssl(bool has_succeeded) {
  if (has_succeeded) return;
  throw Failure{Code::kUnavailable, "OpenSSL cannot set up TLS 1.3 with " + std::string(kSuite) +
                                        " (" + openssl_reason() + "); check its openssl.cnf"};
}

}  // namespace

openssl::Context* TlsSession::context() {
  using namespace openssl;
  static Context* const shared = [] {
    const Library& library = Library::get();
    Context* const context = library.SSL_CTX_new(library.TLS_method());
    require_openssl(context && library.SSL_CTX_ctrl(context, kCtrlMinVersion, kTls13, nullptr) &&
                    library.SSL_CTX_set_ciphersuites(context, kSuite) &&
                    library.SSL_CTX_set_num_tickets(context, 0));
    library.SSL_CTX_ctrl(context, kCtrlSessionCacheMode, 0, nullptr);
    library.SSL_CTX_clear_options(context, kAllowNoKeyExchange | kMiddleboxCompatibility);
    library.SSL_CTX_set_psk_use_session_callback(
        context,
        [](Ssl* ssl, const Digest*, const unsigned char** id, size_t* size, PskSession** psk) {
          *id = kIdentity;
          *size = sizeof kIdentity;
          return int{(*psk = make_psk(ssl)) != nullptr};
        });
    library.SSL_CTX_set_psk_find_session_callback(
        context, [](Ssl* ssl, const unsigned char*, size_t, PskSession** psk) {
          return int{(*psk = make_psk(ssl)) != nullptr};
        });
    return context;
  }();
  return shared;
}

openssl::PskSession* TlsSession::make_psk(openssl::Ssl* ssl) {
  const auto& library = openssl::Library::get();
  const TlsKey& key = static_cast<TlsSession*>(library.SSL_get_ex_data(ssl, kOwnerSlot))->key_;
  openssl::PskSession* const psk = library.SSL_SESSION_new();
  if (psk && library.SSL_SESSION_set1_master_key(psk, key.data(), key.size()) &&
      library.SSL_SESSION_set_cipher(psk, library.SSL_CIPHER_find(ssl, kSuiteId)) &&
      library.SSL_SESSION_set_protocol_version(psk, openssl::kTls13)) {
    return psk;
  }
  library.SSL_SESSION_free(psk);
  return nullptr;
}

TlsSession::TlsSession(const TlsKey& key, bool is_server) : key_(key) {
  clear_errors();
  ssl_.reset(library_.SSL_new(context()));
  openssl::Bio* network;
  require_openssl(ssl_ && library_.SSL_set_ex_data(ssl_.get(), kOwnerSlot, this) &&
                  library_.BIO_new_bio_pair(&inner_, kCiphertextBytes, &network, kCiphertextBytes));
  network_.reset(network);
  library_.SSL_set_bio(ssl_.get(), inner_, inner_);
  if (is_server) {
    library_.SSL_set_accept_state(ssl_.get());
  } else {
    // No certificate is trusted, so a server cannot offer one in place of the key.
    library_.SSL_set_verify(ssl_.get(), openssl::kVerifyPeer, nullptr);
    library_.SSL_set_connect_state(ssl_.get());
  }
}

Buffer TlsSession::output() {
  char* data = nullptr;
  const bool is_empty = library_.BIO_ctrl_pending(network_.get()) == 0;
  const int size = is_empty ? 0 : library_.BIO_nread0(network_.get(), &data);
  return host_buffer(data, size);
}

void TlsSession::on_sent(size_t size) {
  char* data;
  if (size > 0) library_.BIO_nread(network_.get(), &data, size);
}

Buffer TlsSession::input_room() {
  char* data = nullptr;
  const int size = library_.BIO_nwrite0(network_.get(), &data);
  return host_buffer(data, std::max(size, 0));
}

void TlsSession::on_received(size_t size) {
  char* data;
  if (size > 0) library_.BIO_nwrite(network_.get(), &data, size);
}

bool TlsSession::has_input() const {
  return library_.BIO_ctrl_pending(inner_) > 0 || library_.SSL_pending(ssl_.get()) > 0;
}

bool TlsSession::is_in_record() const {
  constexpr std::string_view kReadingBody = "RB";
  return !has_input() && (library_.SSL_has_pending(ssl_.get()) ||
                          library_.SSL_rstate_string(ssl_.get()) == kReadingBody);
}

bool TlsSession::shake_hands() {
  if (is_established_) return true;
  clear_errors();
  if (!check(library_.SSL_do_handshake(ssl_.get()))) return false;
  if (!library_.SSL_session_reused(ssl_.get())) {
    throw Failure{Code::kHangup, "its TLS handshake did not use the key"};
  }
  return is_established_ = true;
}

bool TlsSession::has_room() const {
  return library_.BIO_ctrl_get_write_guarantee(inner_) >= kRecordRoom;
}

void TlsSession::encrypt(Buffer plaintext) {
  if (++records_ == kRecordsPerKey) update_key();
  clear_errors();
  check(library_.SSL_write(ssl_.get(), plaintext.host(), plaintext.size));
}

void TlsSession::update_key() {
  records_ = 0;
  clear_errors();
  check(library_.SSL_key_update(ssl_.get(), openssl::kUpdateNotRequested));
  check(library_.SSL_do_handshake(ssl_.get()));
}

size_t TlsSession::decrypt(Buffer into) {
  clear_errors();
  const int size = library_.SSL_read(ssl_.get(), into.host(), std::min(into.size, kRecordBytes));
  return check(size) ? size : 0;
}

// Other users of OpenSSL on this thread may have left errors. Looking is quicker than clearing.
void TlsSession::clear_errors() const {
  if (library_.ERR_peek_error() != 0) library_.ERR_clear_error();
}

bool TlsSession::check(int result) const {
  if (result > 0) return true;
  if (library_.SSL_get_error(ssl_.get(), result) == openssl::kErrorWantRead) return false;
  const std::string problem = is_established_
                                  ? "its encrypted connection was altered on the way"
                                  : "its handshake was altered on the way, or has failed";
  throw Failure{Code::kHangup, problem + " (TLS: " + openssl_reason() + ")"};
}

}  // namespace ranklink
