#include "transport/tls/tls.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "binding/transports/registry.h"
#include "binding/transports/tcp.h"

namespace ranklink {
namespace {

TlsKey tls_key(const nb::bytes& given) {
  TlsKey key;
  if (given.size() != key.size()) throw Failure{Code::kInvalid, "a TLS key must have 32 bytes"};
  std::memcpy(key.data(), given.data(), key.size());
  return key;
}

// A channel's encrypted connection. Its handshake takes the place of the ready bytes.
class TlsConnection {
 public:
  TlsConnection(const WeightedSockets& sockets, const nb::bytes& key, bool is_server)
      : stream_(
            std::make_unique<TlsStream>(open_rails(rails_of(sockets)), tls_key(key), is_server)),
        fd_(stream_->fd()) {}

  int fd() const { return fd_; }
  const std::string& failure() const { return failure_; }

  bool awaits_rest() { return stream().awaits_rest(); }

  std::optional<bool> receive_ready() {
    try {
      do {
        stream().on_event();
        if (stream().shake_hands()) return true;
      } while (stream().stop_polling(false) == 0);
      return std::nullopt;
    } catch (const Failure& why) {
      failure_ = why.text;
      return false;
    }
  }

  TransportFactory take() {
    stream();
    return TransportFactory(
        [stream = std::move(stream_)](const ChannelInfo&) mutable { return std::move(stream); });
  }

 private:
  TlsStream& stream() {
    if (!stream_) throw Failure{Code::kInvalid, "this connection has been taken already"};
    return *stream_;
  }

  std::unique_ptr<TlsStream> stream_;
  const int fd_;
  std::string failure_;
};

// A session that takes and gives bytes, for a link between daemons.
class TlsCodec {
 public:
  TlsCodec(const nb::bytes& key, bool is_server) : session_(tls_key(key), is_server) {
    session_.shake_hands();
  }

  bool is_established() const { return session_.is_established(); }

  nb::bytes decrypt(const nb::bytes& ciphertext) {
    std::string plaintext;
    for (Buffer rest = host_buffer(ciphertext.data(), ciphertext.size()); rest.size > 0;) {
      const Buffer room = session_.input_room();
      const Buffer part = rest.slice(0, std::min(rest.size, room.size));
      copy_bytes(room, part);
      session_.on_received(part.size);
      rest = rest.after(part.size);
      char record[TlsSession::kRecordBytes];
      while (session_.shake_hands() && session_.has_input()) {
        plaintext.append(record, session_.decrypt(host_buffer(record, sizeof record)));
      }
    }
    return nb::bytes(plaintext.data(), plaintext.size());
  }

  nb::bytes encrypt(const nb::bytes& plaintext) {
    if (plaintext.size() > 0 && !is_established()) {
      throw Failure{Code::kInvalid, "the TLS handshake is not over"};
    }
    std::string ciphertext;
    take_output(ciphertext);
    const Buffer whole = host_buffer(plaintext.data(), plaintext.size());
    for (size_t at = 0; at < whole.size; at += TlsSession::kRecordBytes) {
      session_.encrypt(whole.slice(at, std::min(whole.size - at, TlsSession::kRecordBytes)));
      take_output(ciphertext);
    }
    return nb::bytes(ciphertext.data(), ciphertext.size());
  }

 private:
  void take_output(std::string& into) {
    for (Buffer part; (part = session_.output()).size > 0; session_.on_sent(part.size)) {
      into.append(reinterpret_cast<const char*>(part.host()), part.size);
    }
  }

  TlsSession session_;
};

const TransportBinding kTls([](nb::module_& module) {
  module.def("openssl_version", [] { return openssl::Library::get().OpenSSL_version(0); });
  nb::class_<TlsConnection>(module, "TlsConnection")
      .def(nb::init<const WeightedSockets&, const nb::bytes&, bool>())
      .def("fileno", &TlsConnection::fd)
      .def_prop_ro("failure", &TlsConnection::failure)
      .def("awaits_rest", &TlsConnection::awaits_rest)
      .def("receive_ready", &TlsConnection::receive_ready)
      .def("take", &TlsConnection::take);
  nb::class_<TlsCodec>(module, "TlsCodec")
      .def(nb::init<const nb::bytes&, bool>(), nb::arg("key"), nb::arg("is_server"))
      .def_prop_ro("is_established", &TlsCodec::is_established)
      .def("decrypt", &TlsCodec::decrypt)
      .def("encrypt", &TlsCodec::encrypt);
});

}  // namespace
}  // namespace ranklink
