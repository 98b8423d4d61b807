// A byte stream over RDMA sends, which survives the loss of paths. docs/wire.md gives the format.
//
// A packet stays in its send slot until the peer has read it, so the slots are both the window and
// the replay buffer. Every packet names the paths that its sender has given up. Each end drains
// those paths, and resends the unread packets on the first path that is left, or else on TCP.
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/poller.h"
#include "transport/tcp/tcp.h"
#include "transport/verbs/one_sided.h"

namespace ranklink {
namespace {

struct Header {
  uint64_t position;  // In the stream, of the first byte that follows.
  uint64_t read;      // How many of the peer's packets this end has finished with.
  uint32_t lost;
  uint32_t reserved;
};

constexpr size_t kPayloadBytes = Path::kSlotBytes - sizeof(Header);
constexpr uint64_t kReadsPerCredit = Path::kSendSlots / 4;
// Below this, copying through the slots costs less than registering the buffers at both ends.
constexpr size_t kRdmaEagerLimit = 64 << 10;
// After the last path is lost, how long TCP has to show that it works.
constexpr unsigned kTcpTimeoutMs = 3000;
constexpr uint64_t kDeviceEvent = 1;

std::vector<OneSided::Rail> rails_of(const std::vector<WeightedPath>& paths) {
  std::vector<OneSided::Rail> rails;
  for (const auto& [path, weight] : paths) {
    rails.push_back({std::static_pointer_cast<Path>(path), weight});
  }
  return rails;
}

class Rdma final : public Transport {
 public:
  Rdma(const std::vector<WeightedPath>& paths, Fd socket, OnLoss on_loss)
      : rails_(rails_of(paths)),
        all_((1 << paths.size()) - 1),
        tcp_(open_tcp(std::move(socket))),
        on_loss_(std::move(on_loss)) {
    for (const auto& rail : rails_) {
      poller_.watch(rail.path->fd(), 0, EPOLLIN);
      // All channels share this descriptor, so none reads it, and each is woken by every new event.
      poller_.watch(rail.path->device()->context()->async_fd, 0, EPOLLIN | EPOLLET, kDeviceEvent);
    }
    watch_socket(EPOLLIN);
    fail_over();
  }

  ~Rdma() override {
    for (const auto& rail : rails_) rail.path->drain([](const Path::Completion&) {});
  }

  size_t write(std::span<const Buffer> pieces) override {
    if (!is_on_tcp() && !has_room()) poll_paths();
    if (is_on_tcp()) return flush_replay() && has_resumed() ? tcp_->write(pieces) : 0;
    size_t total = 0;
    for (Source source(pieces); !source.empty() && has_room();) {
      const size_t slot = sent_ % Path::kSendSlots;
      std::byte* payload = packet_path().send_slot(slot) + sizeof(Header);
      const size_t size = source.copy_to(host_buffer(payload, kPayloadBytes));
      unread_[slot] = {written_, size};
      send(slot, unread_[slot]);
      ++sent_;
      written_ += size;
      total += size;
    }
    fail_over();
    return total;
  }

  size_t read(Sink& sink, size_t size) override {
    if (inbox_.empty()) poll_paths();
    if (!inbox_.empty()) return read_packets(sink, size);
    if (hangup_) throw explained(*hangup_);
    if (!is_on_tcp()) return 0;
    try {
      return read_socket(sink, size);
    } catch (const Failure& failure) {
      throw explained(failure);
    }
  }

  bool delivered() override {
    poll_paths();
    return is_on_tcp() ? replay_.empty() && tcp_->delivered()
                       : packet_path().packets_in_flight() == 0;
  }

  int fd() const override { return poller_.fd(); }

  void on_event() override {
    for_each_live([](size_t, Path& path) { path.clear_events(); });
    if (has_device_event()) for_each_live([](size_t, Path& path) { path.check_port(); });
    tcp_->on_event();
    read_tcp_header();
  }

  // While RDMA works, nothing polls the socket, so its events must still be watched.
  uint32_t start_polling() override { return is_on_tcp() ? 0 : uint32_t{EPOLLIN}; }

  uint32_t stop_polling(bool writing) override {
    for_each_live([](size_t, Path& path) { path.request_event(); });
    if (poll_paths() || !inbox_.empty() || hangup_ || one_sided_.has_outcome()) return 0;
    if (is_on_tcp()) {
      const uint32_t events = tcp_->stop_polling(!replay_.empty() || (writing && has_resumed()));
      if (events == 0) return 0;
      watch_socket(events);
    }
    is_armed_ = true;
    return EPOLLIN;
  }

  // Work that a NIC refused to take gives no event.
  bool is_armed() const override {
    for (size_t index = 0; index < rails_.size(); ++index) {
      if (!(lost_ >> index & 1) && !rails_[index].path->error().empty()) return false;
    }
    return is_armed_;
  }

  size_t eager_limit() const override { return kRdmaEagerLimit; }
  RemoteAccess* remote() override { return &one_sided_; }

 private:
  struct Packet {
    uint64_t position;
    size_t size;
  };
  struct Arrival {
    Path* path;
    uint32_t slot;
    std::span<const std::byte> bytes;
  };

  bool is_on_tcp() const { return lost_ == all_; }
  bool has_resumed() const { return header_read_ == sizeof(Header); }
  Path& packet_path() const { return *rails_[std::countr_one(lost_)].path; }
  bool can_post() const { return packet_path().packets_in_flight() < Path::kPacketDepth; }
  // The peer may have read a packet from a lost path while the NIC has yet to send its replay, so
  // a slot is free only when the peer and the NIC have both finished with it.
  bool has_room() const {
    return sent_ - peer_read_ < Path::kSendSlots &&
           packet_path().packets_in_flight() < Path::kSendSlots;
  }

  bool has_device_event() const {
    std::array<epoll_event, 2 * kMaxPaths + 1> events;
    const int count = epoll_wait(poller_.fd(), events.data(), events.size(), 0);
    return std::any_of(events.data(), events.data() + std::max(count, 0),
                       [](const epoll_event& event) { return event.data.u64 == kDeviceEvent; });
  }

  template <class Action>
  void for_each_live(Action act) {
    for (size_t index = 0; index < rails_.size(); ++index) {
      if (!(lost_ >> index & 1)) act(index, *rails_[index].path);
    }
  }

  void send(size_t slot, Packet packet) {
    const Header header{packet.position, read_, lost_};
    std::memcpy(packet_path().send_slot(slot), &header, sizeof header);
    packet_path().send(slot, sizeof header + packet.size);
    last_header_ = header;
  }

  void send_update() {
    const bool has_changed =
        read_ - last_header_.read >= kReadsPerCredit || last_header_.lost != lost_;
    if (has_changed && !is_on_tcp() && can_post()) send(Path::kSendSlots, {written_, 0});
  }

  // Returns whether anything happened.
  bool poll_paths() {
    bool moved = false;
    for_each_live([&](size_t index, Path& path) {
      moved |= path.poll([&](const Path::Completion& done) { on_completion(index, done); });
    });
    send_update();
    one_sided_.advance();
    return fail_over() || moved;
  }

  void on_completion(size_t index, const Path::Completion& done) {
    if (done.kind == Path::Completion::kChain) one_sided_.on_chain_done(index, done.index);
    if (done.kind != Path::Completion::kReceived) return;
    Path& path = *rails_[index].path;
    const std::span<const std::byte> bytes(path.receive_slot(done.index), done.bytes);
    Header header;
    std::memcpy(&header, bytes.data(), sizeof header);
    if (bytes.size() < sizeof header || header.read > sent_ ||
        (bytes.size() > sizeof header && header.position > received_)) {
      hangup_ = {Code::kProtocol, "an RDMA packet is out of sequence"};
      return;
    }
    apply_header(header);
    if (header.position < received_ || bytes.size() == sizeof header) {
      return path.receive_into(done.index);
    }
    inbox_.push_back({&path, done.index, bytes.subspan(sizeof header)});
    received_ += inbox_.back().bytes.size();
  }

  void apply_header(const Header& header) {
    peer_read_ = std::clamp(header.read, peer_read_, sent_);
    peer_lost_ |= header.lost & all_;
    if (peer_lost_ == lost_) one_sided_.resume();
  }

  size_t read_packets(Sink& sink, size_t size) {
    size_t total = 0;
    while (total < size && !inbox_.empty()) {
      Arrival& arrival = inbox_.front();
      const size_t length = std::min(size - total, arrival.bytes.size());
      sink.take(host_buffer(arrival.bytes.data(), length));
      total += length;
      arrival.bytes = arrival.bytes.subspan(length);
      if (!arrival.bytes.empty()) break;
      arrival.path->receive_into(arrival.slot);
      inbox_.pop_front();
      ++read_;
    }
    send_update();
    return total;
  }

  // Gives up the paths that have failed at either end. Returns whether there were any.
  bool fail_over() {
    const uint32_t before = lost_;
    while (drain_failed()) continue;
    if (lost_ == before) return false;
    is_armed_ = false;
    one_sided_.pause(lost_);
    if (peer_lost_ == lost_) one_sided_.resume();
    if (on_loss_) on_loss_(lost_, error_);
    if (std::countr_one(lost_) != std::countr_one(before)) {
      replay(*rails_[std::countr_one(before)].path);
    }
    send_update();
    one_sided_.advance();
    fail_over();
    return true;
  }

  bool drain_failed() {
    const uint32_t before = lost_;
    for_each_live([&](size_t index, Path& path) {
      if (peer_lost_ >> index & 1) path.fail("the peer has given it up");
      if (path.error().empty()) return;
      error_ = path.error();
      poller_.watch(path.fd(), EPOLLIN, 0);
      path.drain([&](const Path::Completion& done) { on_completion(index, done); });
      lost_ |= 1 << index;
    });
    return lost_ != before;
  }

  void replay(const Path& old) {
    if (is_on_tcp()) {
      const bool has_unread = peer_read_ < sent_;
      const Header header{has_unread ? unread_[peer_read_ % Path::kSendSlots].position : written_,
                          read_, lost_};
      replay_.assign(reinterpret_cast<const char*>(&header), sizeof header);
      if (!has_resumed()) set_tcp_timeout(kTcpTimeoutMs);
    }
    for (uint64_t number = peer_read_; number < sent_; ++number) {
      const size_t slot = number % Path::kSendSlots;
      const std::byte* payload = old.send_slot(slot) + sizeof(Header);
      if (is_on_tcp()) {
        replay_.append(reinterpret_cast<const char*>(payload), unread_[slot].size);
      } else {
        std::memcpy(packet_path().send_slot(slot) + sizeof(Header), payload, unread_[slot].size);
        send(slot, unread_[slot]);
      }
    }
    flush_replay();
  }

  // Returns whether all of the replay has been written.
  bool flush_replay() {
    if (replay_.empty()) return true;
    const Buffer piece = host_buffer(replay_.data(), replay_.size());
    return replay_.erase(0, tcp_->write({&piece, 1})).empty();
  }

  void read_tcp_header() {
    if (has_resumed() || hangup_) return;
    try {
      Sink sink(host_buffer(&tcp_header_, sizeof(Header)).after(header_read_));
      header_read_ += tcp_->read(sink, sizeof(Header) - header_read_);
      if (!has_resumed()) return;
      set_tcp_timeout(0);
      apply_header(tcp_header_);
      fail_over();
      require(is_on_tcp() && tcp_header_.position <= received_, "a move to TCP is out of sequence");
      repeated_ = received_ - tcp_header_.position;
    } catch (const Failure& failure) {
      hangup_ = failure;
    }
  }

  size_t read_socket(Sink& sink, size_t size) {
    flush_replay();
    read_tcp_header();
    if (!has_resumed() || hangup_) return 0;
    Sink nowhere;
    while (repeated_ > 0) {
      const size_t got = tcp_->read(nowhere, repeated_);
      if (got == 0) return 0;
      repeated_ -= got;
    }
    return tcp_->read(sink, size);
  }

  Failure explained(const Failure& failure) const {
    if (failure.code != Code::kCut || error_.empty()) return failure;
    return {Code::kCut, "no path to it is left: " + error_ + ", and " + failure.text};
  }

  void set_tcp_timeout(unsigned milliseconds) const {
    setsockopt(tcp_->fd(), IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, sizeof milliseconds);
  }

  void watch_socket(uint32_t events) {
    poller_.watch(tcp_->fd(), std::exchange(socket_events_, events), events);
  }

  const std::vector<OneSided::Rail> rails_;
  const uint32_t all_;
  const std::unique_ptr<Transport> tcp_;
  OnLoss on_loss_;
  // A channel that is being aborted does not report the paths that the abort loses.
  OneSided one_sided_{rails_, [this] {
                        on_loss_ = nullptr;
                        fail_over();
                      }};
  Poller poller_;
  uint32_t socket_events_ = 0;
  bool is_armed_ = false;

  uint32_t lost_ = 0;
  uint32_t peer_lost_ = 0;
  std::string error_;
  std::optional<Failure> hangup_;

  uint64_t written_ = 0;  // Bytes.
  uint64_t sent_ = 0;     // Packets with data.
  uint64_t peer_read_ = 0;
  std::array<Packet, Path::kSendSlots> unread_;
  Header last_header_ = {};

  uint64_t received_ = 0;  // Bytes.
  uint64_t read_ = 0;      // Packets with data.
  std::deque<Arrival> inbox_;

  std::string replay_;  // What TCP must carry first.
  Header tcp_header_;
  size_t header_read_ = 0;
  size_t repeated_ = 0;  // Bytes at the start of TCP's stream that RDMA had delivered.
};

}  // namespace

std::unique_ptr<Transport> open_rdma(std::vector<WeightedPath> paths, Fd socket, OnLoss on_loss) {
  if (paths.empty() || paths.size() > kMaxPaths) {
    throw Failure{Code::kInvalid, "a channel has 1 to " + std::to_string(kMaxPaths) + " paths"};
  }
  return std::make_unique<Rdma>(paths, std::move(socket), std::move(on_loss));
}

}  // namespace ranklink
