// A toy transport: a TCP stream whose bytes are XORed with a key of 8 bytes for each direction.
// It shows what a transport needs in C++, and only `make sanitized` compiles it.
#include <bit>

#include "binding/transports/registry.h"
#include "transport/tcp/tcp.h"

namespace ranklink {
namespace {

class Toy final : public Transport {
 public:
  Toy(Fd socket, uint64_t send_key, uint64_t receive_key)
      : tcp_(open_tcp(std::move(socket))), send_key_(send_key), receive_key_(receive_key) {}

  // Taking only some of the bytes is allowed. The channel offers the rest again.
  size_t write(std::span<const Buffer> pieces) override {
    const size_t size = Source(pieces).copy_to(first(sizeof words_));
    apply(send_key_, sent_, size);
    const Buffer scrambled = first(size);
    const size_t written = tcp_->write({&scrambled, 1});
    sent_ += written;
    return written;
  }

  size_t read(Sink& sink, size_t size) override {
    Sink scrambled(first(sizeof words_));
    const size_t got = tcp_->read(scrambled, std::min(size, sizeof words_));
    apply(receive_key_, received_, got);
    received_ += got;
    sink.take(first(got));
    return got;
  }

  bool delivered() override { return tcp_->delivered(); }
  Silence silence() override { return tcp_->silence(); }
  int fd() const override { return tcp_->fd(); }
  void on_event() override { tcp_->on_event(); }
  uint32_t stop_polling(bool writing) override { return tcp_->stop_polling(writing); }
  size_t eager_limit() const override { return tcp_->eager_limit(); }

 private:
  Buffer first(size_t bytes) { return host_buffer(words_, bytes); }

  // Byte N of the stream is XORed with byte N % 8 of the key. `words_` starts at `position`.
  void apply(uint64_t key, uint64_t position, size_t size) {
    const uint64_t aligned = std::rotr(key, position % 8 * 8);
    for (size_t word = 0; word * 8 < size; ++word) words_[word] ^= aligned;
  }

  const std::unique_ptr<Transport> tcp_;
  const uint64_t send_key_, receive_key_;
  uint64_t sent_ = 0, received_ = 0;
  uint64_t words_[8192] = {};
};

uint64_t toy_key(const nb::bytes& bytes) {
  uint64_t key;
  if (bytes.size() != sizeof key) throw Failure{Code::kInvalid, "open_toy: a key has 8 bytes"};
  std::memcpy(&key, bytes.data(), sizeof key);
  return key;
}

// The channel calls the factory later, without the GIL, so it must hold no Python object.
TransportFactory toy_factory(Descriptor& fd, nb::bytes send_key, nb::bytes receive_key) {
  const uint64_t send = toy_key(send_key), receive = toy_key(receive_key);
  return TransportFactory([socket = fd.take(), send, receive](const ChannelInfo&) mutable {
    return std::make_unique<Toy>(std::move(socket), send, receive);
  });
}

const TransportBinding kToy([](nb::module_& module) {
  module.def("open_toy", &toy_factory, nb::arg("fd"), nb::arg("send_key"), nb::arg("receive_key"));
});

}  // namespace
}  // namespace ranklink
