// The part of libssl that is used. It is loaded at run time, and a build needs none of its headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ranklink::openssl {

struct Bio;
struct Cipher;
struct Context;
struct Digest;
struct Method;
struct PskSession;
struct Ssl;

// From ssl.h. They are the same in every release from 1.1.1.
constexpr int kTls13 = 0x0304;
constexpr int kCtrlSessionCacheMode = 44;
constexpr int kCtrlMinVersion = 123;
constexpr int kErrorWantRead = 2;
constexpr int kVerifyPeer = 1;
constexpr int kUpdateNotRequested = 0;
constexpr uint64_t kAllowNoKeyExchange = 1 << 10;
constexpr uint64_t kMiddleboxCompatibility = 1 << 20;

using UsePsk = int (*)(Ssl*, const Digest*, const unsigned char**, size_t*, PskSession**);
using FindPsk = int (*)(Ssl*, const unsigned char*, size_t, PskSession**);

class Library {
  Library();
  void* find(const char* name) const;
  void* const handle_;

 public:
  // Throws kUnavailable if there is no libssl that has TLS 1.3.
  static const Library& get();

#define RANKLINK_OPENSSL(result, name, ...) \
  result (*const name)(__VA_ARGS__) = reinterpret_cast<result (*)(__VA_ARGS__)>(find(#name))

  RANKLINK_OPENSSL(const char*, OpenSSL_version, int);
  RANKLINK_OPENSSL(void, ERR_clear_error);
  RANKLINK_OPENSSL(unsigned long, ERR_peek_error);
  RANKLINK_OPENSSL(const char*, ERR_reason_error_string, unsigned long);

  RANKLINK_OPENSSL(int, BIO_new_bio_pair, Bio**, size_t, Bio**, size_t);
  RANKLINK_OPENSSL(int, BIO_free, Bio*);
  RANKLINK_OPENSSL(size_t, BIO_ctrl_pending, Bio*);
  RANKLINK_OPENSSL(size_t, BIO_ctrl_get_write_guarantee, Bio*);
  RANKLINK_OPENSSL(int, BIO_nread0, Bio*, char**);
  RANKLINK_OPENSSL(int, BIO_nread, Bio*, char**, int);
  RANKLINK_OPENSSL(int, BIO_nwrite0, Bio*, char**);
  RANKLINK_OPENSSL(int, BIO_nwrite, Bio*, char**, int);

  RANKLINK_OPENSSL(const Method*, TLS_method);
  RANKLINK_OPENSSL(Context*, SSL_CTX_new, const Method*);
  RANKLINK_OPENSSL(long, SSL_CTX_ctrl, Context*, int, long, void*);
  RANKLINK_OPENSSL(uint64_t, SSL_CTX_clear_options, Context*, uint64_t);
  RANKLINK_OPENSSL(int, SSL_CTX_set_ciphersuites, Context*, const char*);
  RANKLINK_OPENSSL(int, SSL_CTX_set_num_tickets, Context*, size_t);
  RANKLINK_OPENSSL(void, SSL_CTX_set_psk_use_session_callback, Context*, UsePsk);
  RANKLINK_OPENSSL(void, SSL_CTX_set_psk_find_session_callback, Context*, FindPsk);

  RANKLINK_OPENSSL(const Cipher*, SSL_CIPHER_find, Ssl*, const unsigned char*);
  RANKLINK_OPENSSL(PskSession*, SSL_SESSION_new);
  RANKLINK_OPENSSL(void, SSL_SESSION_free, PskSession*);
  RANKLINK_OPENSSL(int, SSL_SESSION_set1_master_key, PskSession*, const unsigned char*, size_t);
  RANKLINK_OPENSSL(int, SSL_SESSION_set_cipher, PskSession*, const Cipher*);
  RANKLINK_OPENSSL(int, SSL_SESSION_set_protocol_version, PskSession*, int);

  RANKLINK_OPENSSL(Ssl*, SSL_new, Context*);
  RANKLINK_OPENSSL(void, SSL_free, Ssl*);
  RANKLINK_OPENSSL(void, SSL_set_bio, Ssl*, Bio*, Bio*);
  RANKLINK_OPENSSL(int, SSL_set_ex_data, Ssl*, int, void*);
  RANKLINK_OPENSSL(void*, SSL_get_ex_data, const Ssl*, int);
  RANKLINK_OPENSSL(void, SSL_set_verify, Ssl*, int, void*);
  RANKLINK_OPENSSL(void, SSL_set_accept_state, Ssl*);
  RANKLINK_OPENSSL(void, SSL_set_connect_state, Ssl*);
  RANKLINK_OPENSSL(int, SSL_do_handshake, Ssl*);
  RANKLINK_OPENSSL(int, SSL_session_reused, const Ssl*);
  RANKLINK_OPENSSL(int, SSL_key_update, Ssl*, int);
  RANKLINK_OPENSSL(int, SSL_read, Ssl*, void*, int);
  RANKLINK_OPENSSL(int, SSL_write, Ssl*, const void*, int);
  RANKLINK_OPENSSL(int, SSL_get_error, const Ssl*, int);
  RANKLINK_OPENSSL(int, SSL_pending, const Ssl*);
  RANKLINK_OPENSSL(int, SSL_has_pending, const Ssl*);
  RANKLINK_OPENSSL(const char*, SSL_rstate_string, const Ssl*);

#undef RANKLINK_OPENSSL
};

}  // namespace ranklink::openssl
