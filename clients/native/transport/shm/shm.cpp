#include "transport/shm/shm.h"

#include <sys/epoll.h>
#include <sys/mman.h>

#include "base/failure.h"

namespace ranklink {
namespace {

// Below this, two copies through the cache are quicker than a rendezvous and a system call.
constexpr size_t kShmEagerLimit = 64 << 10;

class Shm final : public Transport {
 public:
  Shm(const Fd& memfd, Fd socket, int side, const PollingFlag& polling_flag,
      DowngradeHandler on_downgrade)
      : mapping_(memfd, sizeof(Segment)),
        mine_(reinterpret_cast<Segment*>(mapping_.data())->sides[side]),
        theirs_(reinterpret_cast<Segment*>(mapping_.data())->sides[1 - side]),
        socket_(std::move(socket)),
        writer_(mine_.ring),
        reader_(theirs_.ring),
        direct_(mine_, theirs_, socket_, std::move(on_downgrade)) {
    socket_.send({.kind = ControlMessage::kPollingFlag}, polling_flag.fd());
    madvise(mapping_.data(), mapping_.size(), MADV_DONTFORK);
  }

  ~Shm() override { direct_.revoke_all(); }

  size_t write(std::span<const Buffer> pieces) override {
    const size_t written = writer_.write(pieces);
    if (written > 0) wake_peer(Side::kWantsData);
    return written;
  }

  size_t read(Sink& sink, size_t size) override {
    const size_t got = reader_.read(sink, size);
    if (reader_.take_freed()) wake_peer(Side::kWantsRoom);
    if (got > 0) return got;
    if (socket_.hung_up()) throw Failure{Code::kHangup, "its process has ended"};
    socket_.throw_if_failed();
    return 0;
  }

  bool delivered() override { return true; }

  int fd() const override { return socket_.fd(); }
  void on_event() override { direct_.read_control_messages(); }

  uint32_t start_polling() override {
    mine_.asleep.store(0, std::memory_order_relaxed);
    return EPOLLIN;
  }

  uint32_t stop_polling(bool writing) override {
    mine_.asleep.store(Side::kWantsData | (writing ? Side::kWantsRoom : 0));
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const bool has_work = reader_.has_data() || (writing && writer_.has_room());
    if (!has_work && !socket_.has_failed()) return EPOLLIN;
    start_polling();
    return 0;
  }

  bool is_armed() const override { return mine_.asleep.load() != 0 && !socket_.has_failed(); }

  size_t eager_limit() const override { return kShmEagerLimit; }
  DirectAccess* direct() override { return &direct_; }

 private:
  // The fence pairs with the one in stop_polling: either the peer sees the change, or this end sees
  // that the peer sleeps.
  void wake_peer(uint32_t reason) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if ((theirs_.asleep.load(std::memory_order_relaxed) & reason) && theirs_.asleep.exchange(0)) {
      socket_.send({.kind = ControlMessage::kDoorbell});
    }
  }

  Mapping mapping_;
  Side& mine_;
  Side& theirs_;
  ControlSocket socket_;
  RingWriter writer_;
  RingReader reader_;
  ShmDirect direct_;
};

}  // namespace

std::unique_ptr<Transport> open_shm(const Fd& memfd, Fd socket, int side,
                                    const PollingFlag& polling_flag,
                                    DowngradeHandler on_downgrade) {
  reserve(memfd, sizeof(Segment));
  return std::make_unique<Shm>(memfd, std::move(socket), side, polling_flag,
                               std::move(on_downgrade));
}

}  // namespace ranklink
