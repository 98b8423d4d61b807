#include "transport/ascend/ascend.h"

#include "base/poller.h"
#include "transport/ascend/client.h"
#include "transport/ascend/server.h"
#include "transport/tcp/tcp.h"

namespace ranklink::ascend {
namespace {

class Ascend final : public Transport, RemoteAccess {
 public:
  Ascend(Settings settings, Sockets sockets, Report report)
      : stream_(open_tcp(std::move(sockets.stream))),
        paths_(std::make_shared<Paths>(std::move(settings), std::move(report))),
        server_(std::make_shared<Server>(paths_, std::move(sockets.to_client),
                                         std::move(sockets.port_claims))),
        client_(std::make_shared<Client>(paths_, std::move(sockets.to_server))) {
    poller_.watch(client_->outcomes().fd(), 0, EPOLLIN);
  }
  ~Ascend() override { abort(); }

  size_t write(std::span<const Buffer> pieces) override { return stream_->write(pieces); }
  size_t read(Sink& sink, size_t size) override { return stream_->read(sink, size); }
  // So a patient close ends with the listener gone and nothing registered.
  bool delivered() override {
    return stream_->delivered() && !server_->is_running() && !client_->is_running();
  }
  Silence silence() override { return stream_->silence(); }

  int fd() const override { return poller_.fd(); }
  void on_event() override {
    client_->outcomes().clear();
    stream_->on_event();
  }
  uint32_t stop_polling(bool writing) override {
    const uint32_t events = stream_->stop_polling(writing);
    if (events == 0) return 0;
    poller_.watch(stream_->fd(), std::exchange(watched_, events), events);
    return EPOLLIN;
  }

  size_t eager_limit() const override { return stream_->eager_limit(); }
  RemoteAccess* remote() override { return this; }

  bool reaches_devices() const override { return true; }
  std::unique_ptr<Exposure> expose(Buffer buffer, Use use) override {
    return server_->expose(buffer, use);
  }
  bool start(Direction direction, std::string_view keys, std::span<const Extent> extents) override {
    return client_->start(direction, keys, extents);
  }
  std::optional<Outcome> collect() override { return client_->collect(); }
  // The one call that waits: the caller gets its buffers back next, so both NICs must have let go.
  void abort() override {
    paths_->stop_reporting();
    client_->stop();
    server_->stop();
  }

 private:
  const std::unique_ptr<Transport> stream_;
  const std::shared_ptr<Paths> paths_;
  const std::shared_ptr<Server> server_;
  const std::shared_ptr<Client> client_;
  Poller poller_;
  uint32_t watched_ = 0;
};

}  // namespace

std::unique_ptr<Transport> open(Settings settings, Sockets sockets, Report report) {
  // The daemons could not make the control connections.
  if (!sockets.to_server || !sockets.to_client) {
    const uint32_t all = (1u << settings.paths.size()) - 1;
    report("the channel lacks a control connection", all);
    settings.paths.clear();
  }
  return std::make_unique<Ascend>(std::move(settings), std::move(sockets), std::move(report));
}

}  // namespace ranklink::ascend
