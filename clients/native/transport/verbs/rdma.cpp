// A byte stream over RDMA sends, which survives the loss of paths. docs/wire.md gives the format.
//
// A packet is kept until the peer has read it. Every packet names the paths that its sender has
// given up, and each end drains those. Packets go on the first path that is left, or else on TCP.
// When that changes, the unread ones are sent again, so no path ever shows the peer a gap.
#include <algorithm>
#include <bit>
#include <cstring>

#include "base/alarm.h"
#include "transport/verbs/one_sided.h"
#include "transport/verbs/recovery.h"
#include "transport/verbs/socket_path.h"

namespace ranklink {
namespace {

// How many packets with data may be unread.
constexpr uint64_t kRdmaWindow = 32, kSocketWindow = 1024;
constexpr uint64_t kReadsPerCredit = kRdmaWindow / 4;
// Below this, copying through the slots costs less than registering the buffers at both ends.
constexpr size_t kRdmaEagerLimit = 64 << 10;
constexpr Duration kIdleProbeInterval = 2s;

std::vector<OneSided::Rail> rails_of(const std::vector<WeightedPath>& paths) {
  std::vector<OneSided::Rail> rails;
  for (const auto& [path, weight] : paths) {
    rails.push_back({std::static_pointer_cast<Path>(path), weight});
  }
  return rails;
}

class Rdma final : public Transport {
 public:
  Rdma(const std::vector<WeightedPath>& paths, Fd socket, bool is_leader, OnChange on_change)
      : rails_(rails_of(paths)),
        all_((1 << paths.size()) - 1),
        socket_(std::move(socket)),
        on_change_(std::move(on_change)),
        recovery_(rails_, is_leader, waker_, [this](std::string_view message) {
          enqueue(pool::String(message), PacketHeader::kControl);
        }) {
    for (const auto& [path, weight] : rails_) {
      path->set_waker(waker_);
      if (path->settings().relaxed_ordering) flags_ |= PacketHeader::kRelaxed;
      message_bits_ = std::min<int>(message_bits_, std::bit_width(path->largest_message()) - 1);
    }
    poller_.watch(waker_->fd(), 0, EPOLLIN);
    watch_socket(EPOLLIN);
    // With one path there is nothing to choose, so it is tried only by use.
    if (rails_.size() > 1) probe_at_ = Clock::now() + kIdleProbeInterval;
    set_alarm();
    settle();
  }

  ~Rdma() override {
    for (const auto& rail : rails_) rail.path->drain([](const Completion&) {});
  }

  size_t write(std::span<const Buffer> pieces) override {
    if (!has_room()) poll_paths();
    if (awaits_tcp()) {
      socket_.set_impatient(true);
      return 0;
    }
    if (is_bare()) return socket_.flush() ? socket_.stream().write(pieces) : 0;
    const uint64_t before = written_;
    for (Source source(pieces); !source.empty() && has_room();) {
      pool::String bytes;
      while (!source.empty() && bytes.size() < kPacketPayloadBytes) {
        const Buffer part = source.next(kPacketPayloadBytes - bytes.size());
        bytes.append(reinterpret_cast<const char*>(part.host()), part.size);
      }
      if (!bytes.empty()) enqueue(std::move(bytes), 0);
      if (!is_on_tcp()) post_packets();
    }
    const size_t total = written_ - before;
    settle();
    return total;
  }

  size_t read(Sink& sink, size_t size) override {
    if (inbox_.empty()) poll_paths();
    if (!inbox_.empty()) return read_packets(sink, size);
    try {
      if (has_hung_up()) throw *hangup_;
      return socket_.is_bare() ? socket_.read_bare(sink, size, received_) : 0;
    } catch (const Failure& failure) {
      if (failure.code != Code::kCut || error_.empty()) throw;
      throw Failure{Code::kCut, "no path to it is left: " + error_ + ", and " + failure.text};
    }
  }

  bool delivered() override {
    poll_paths();
    if (!is_bare() && posted_ < sent()) return false;
    return is_on_tcp() ? socket_.is_flushed() && socket_.stream().delivered()
                       : packet_path().packets_in_flight() == 0;
  }

  int fd() const override { return poller_.fd(); }

  void on_event() override {
    waker_->clear();
    socket_.stream().on_event();
    is_socket_ready_ = true;
    if (alarm_.is_due()) on_alarm();
  }

  // While RDMA works, nothing polls the socket, so its events must still be watched.
  uint32_t start_polling() override {
    waker_->set_asleep(false);
    return is_on_tcp() ? 0 : uint32_t{EPOLLIN};
  }

  uint32_t stop_polling(bool writing) override {
    for_each_live([](size_t, Path& path) { path.request_event(); });
    if (const auto trial = recovery_.trial()) trial->request_event();
    waker_->set_asleep(true);
    // A writer that was refused may have room now, and no event would say so.
    const bool has_work = poll_paths() || !inbox_.empty() || has_hung_up() ||
                          one_sided_.has_outcome() || (writing && !is_bare() && has_room());
    const bool is_blocked = !socket_.is_flushed() || (writing && is_bare() && !awaits_tcp());
    const uint32_t events = socket_.stream().stop_polling(is_blocked);
    if (has_work || (events == 0 && !hangup_)) {
      is_socket_ready_ |= events == 0;
      waker_->set_asleep(false);
      return 0;
    }
    watch_socket(hangup_ ? 0 : events);
    is_armed_ = true;
    return EPOLLIN;
  }

  // Work that a NIC refused to take gives no event.
  bool is_armed() const override {
    for (size_t index = 0; index < rails_.size(); ++index) {
      if (!is_lost(index) && rails_[index].path->has_failed()) return false;
    }
    // On TCP, a later call may have read the socket, or filled it.
    return is_armed_ && !is_on_tcp() && inbox_.empty();
  }

  size_t eager_limit() const override { return kRdmaEagerLimit; }
  RemoteAccess* remote() override { return &one_sided_; }

 private:
  enum class Peer { kUnknown, kEarlier, kExtended };
  struct Packet {
    uint64_t position;
    uint8_t flags;
    pool::String bytes;
  };
  struct Arrival {
    pool::String packet;
    size_t used = sizeof(PacketHeader);
  };

  bool is_lost(size_t index) const { return lost_ >> index & 1; }
  bool is_on_tcp() const { return lost_ == all_; }
  bool awaits_tcp() const { return is_on_tcp() && peer_lost_ != all_; }
  bool is_bare() const { return is_on_tcp() && peer_ == Peer::kEarlier; }
  // A socket that the network has cut matters only once it is needed.
  bool has_hung_up() const { return hangup_ && (hangup_->code != Code::kCut || is_on_tcp()); }
  Path& packet_path() const { return *rails_[std::countr_one(lost_)].path; }
  uint64_t sent() const { return peer_read_ + unread_.size(); }
  uint64_t window() const { return is_on_tcp() ? kSocketWindow : kRdmaWindow; }
  bool has_room() const { return unread_.size() < window() && !awaits_tcp(); }

  template <class Action>
  void for_each_live(Action act) {
    for (size_t index = 0; index < rails_.size(); ++index) {
      if (!is_lost(index)) act(index, *rails_[index].path);
    }
  }

  void enqueue(pool::String bytes, uint8_t flags) {
    const size_t size = bytes.size();
    unread_.push_back({written_, flags, std::move(bytes)});
    written_ += size;
  }

  bool send(uint64_t position, uint8_t flags, std::string_view bytes) {
    const PacketHeader header{.position = position,
                              .read = read_,
                              .lost = uint16_t(lost_),
                              .returns = returns_,
                              .flags = uint8_t(flags_ | flags),
                              .message_bits = message_bits_,
                              .size = uint16_t(bytes.size())};
    if (!(is_on_tcp() ? socket_.send(header, bytes) : packet_path().send(header, bytes))) {
      return false;
    }
    reported_read_ = read_;
    has_news_ = false;
    return true;
  }

  // Sends the packets that wait, or else a bare header if the peer needs one.
  void post_packets() {
    if (is_on_tcp() && peer_ != Peer::kExtended) {
      if (is_bare() && !bare_replay_.empty()) socket_.append(std::exchange(bare_replay_, {}));
      return;
    }
    posted_ = std::max(posted_, peer_read_);
    for (; posted_ < std::min(sent(), peer_read_ + window()); ++posted_) {
      const Packet& packet = unread_[posted_ - peer_read_];
      if (!send(packet.position, packet.flags, packet.bytes)) return;
    }
    if (has_news_ || read_ - reported_read_ >= kReadsPerCredit) send(written_, 0, {});
  }

  // Returns whether anything happened.
  bool poll_paths() {
    // The socket goes first: what the peer sent before it hung up is then in the queues.
    bool moved = (is_on_tcp() || is_socket_ready_) && poll_socket();
    for_each_live([&](size_t index, Path& path) { moved |= path.poll(handler_for(index)); });
    if (const auto trial = recovery_.trial()) moved |= trial->poll(handler_for(rails_.size()));
    if (alarm_.has_rung()) on_alarm();
    moved |= settle();
    if (recovery_.is_busy() && on_change_) {
      if (recovery_.advance(lost_)) take_back();
      set_alarm();
      moved |= settle();
    }
    if (awaits_tcp() && one_sided_.has_transfers()) socket_.set_impatient(true);
    return moved;
  }

  bool poll_socket() {
    size_t count = 0;
    try {
      for (; count < kSocketWindow && !hangup_; ++count) {
        auto packet = socket_.receive();
        if (!packet) break;
        on_packet(std::move(*packet));
      }
    } catch (const Failure& failure) {
      hangup_ = failure;
      watch_socket(0);
    }
    is_socket_ready_ = count > 0;
    return count > 0;
  }

  struct Handler {
    Rdma& self;
    size_t index;
    void operator()(Completion& done) const {
      if (done.kind == Completion::kChain) self.one_sided_.on_chain_done(index, done.queue);
      if (done.kind == Completion::kReceived) self.on_packet(std::move(done.packet));
    }
  };
  Handler handler_for(size_t index) { return {*this, index}; }

  // This must not throw, or a path would lose count of its completions.
  void on_packet(pool::String packet) {
    try {
      PacketHeader header;
      require(packet.size() >= sizeof header, "an RDMA packet is too short");
      std::memcpy(&header, packet.data(), sizeof header);
      const size_t size = packet.size() - sizeof header;
      require(header.read <= sent() && (size == 0 || header.position <= received_),
              "an RDMA packet is out of sequence");
      apply_header(header);
      if (size == 0 || header.position < received_) return;
      require(inbox_.size() < kSocketWindow, "more RDMA packets came than the window allows");
      received_ += size;
      if (!(header.flags & PacketHeader::kControl)) return inbox_.push_back({std::move(packet)});
      ++read_;
      if (on_change_) recovery_.on_message(std::string_view(packet).substr(sizeof header));
    } catch (const Failure& failure) {
      if (!has_hung_up()) hangup_ = failure;
    }
  }

  void apply_header(const PacketHeader& header) {
    if (peer_ == Peer::kUnknown) meet_peer(header);
    for (; peer_read_ < header.read; ++peer_read_) unread_.pop_front();
    if (header.returns == uint16_t(returns_ + 1)) {
      require(recovery_.trial() != nullptr, "a path has returned without a trial");
      take_back();
    }
    // A header from before a return speaks of that path's old queue pairs.
    const uint16_t age = returns_ - header.returns;
    const uint32_t current = age == 0 ? all_ : age == 1 ? all_ & ~(1 << returned_) : 0;
    peer_lost_ |= header.lost & current;
  }

  void meet_peer(const PacketHeader& header) {
    const bool is_extended = header.flags & PacketHeader::kExtended;
    peer_ = is_extended ? Peer::kExtended : Peer::kEarlier;
    if (is_extended) bare_replay_ = {};
    const int bits = is_extended ? std::clamp<int>(header.message_bits, 12, 31) : 31;
    one_sided_.set_peer({uint64_t{1} << bits, (header.flags & PacketHeader::kRelaxed) != 0});
    has_changed_ |= lost_ != 0;
  }

  size_t read_packets(Sink& sink, size_t size) {
    size_t total = 0;
    while (total < size && !inbox_.empty()) {
      auto& [packet, used] = inbox_.front();
      const size_t length = std::min(size - total, packet.size() - used);
      sink.take(host_buffer(packet.data() + used, length));
      total += length;
      if ((used += length) < packet.size()) break;
      inbox_.pop_front();
      ++read_;
    }
    if (read_ - reported_read_ >= kReadsPerCredit) settle();
    return total;
  }

  // Gives up the paths that have failed at either end, and posts what can be posted. Returns
  // whether the paths have changed.
  bool settle() {
    for (bool moved = false;; moved = true) {
      while (drain_failed()) continue;
      const bool has_changed = std::exchange(has_changed_, false);
      if (has_changed) on_paths_changed();
      if (peer_lost_ == lost_) one_sided_.resume();
      if (!awaits_tcp()) socket_.set_impatient(false);
      post_packets();
      socket_.flush();
      one_sided_.advance();
      if (!has_changed && !has_failed_path()) return moved;
    }
  }

  bool has_failed_path() {
    bool found = false;
    for_each_live([&](size_t, Path& path) { found |= path.has_failed(); });
    return found;
  }

  bool drain_failed() {
    bool found = false;
    for_each_live([&](size_t index, Path& path) {
      if (peer_lost_ >> index & 1) path.fail("the peer has given it up");
      if (!path.has_failed()) return;
      error_ = path.error();
      was_sending_ |= path.packets_in_flight() > 0;
      path.drain(handler_for(index));
      lost_ |= 1 << index;
      recovery_.on_lost(index);
      one_sided_.pause(lost_);
      found = has_changed_ = true;
    });
    if (found && on_change_) on_change_(lost_, error_);
    return found;
  }

  void take_back() {
    returned_ = recovery_.trial_index();
    rails_[returned_].path = recovery_.take_trial();
    lost_ &= ~(1 << returned_);
    peer_lost_ &= ~(1 << returned_);
    ++returns_;
    has_changed_ = true;
    one_sided_.pause(lost_);
    if (on_change_) on_change_(lost_, "it works again");
  }

  void on_paths_changed() {
    is_armed_ = false;
    has_news_ = true;
    set_alarm();
    const bool was_sending = std::exchange(was_sending_, false);
    const size_t carrier = std::countr_one(lost_);
    if (std::exchange(carrier_, carrier) == carrier) return;
    posted_ = peer_read_;
    if (!is_on_tcp()) return;
    // An idle channel can wait for a network that is down, as one on TCP would.
    socket_.set_impatient(was_sending);
    if (peer_ == Peer::kExtended) return;
    send(unread_.empty() ? written_ : unread_.front().position, 0, {});
    for (const Packet& packet : unread_) bare_replay_ += packet.bytes;
  }

  void on_alarm() {
    if (Clock::now() >= probe_at_) {
      for_each_live([](size_t, Path& path) { path.probe(); });
      probe_at_ = Clock::now() + kIdleProbeInterval;
    }
    if (peer_ == Peer::kExtended) recovery_.on_time(lost_);
    set_alarm();
  }

  void set_alarm() {
    const Time retry_at = peer_ == Peer::kExtended ? recovery_.due(lost_) : Time::max();
    alarm_.set(on_change_ ? std::min(probe_at_, retry_at) : Time::max());
  }

  void watch_socket(uint32_t events) {
    poller_.watch(socket_.stream().fd(), std::exchange(socket_events_, events), events);
  }

  std::vector<OneSided::Rail> rails_;
  const uint32_t all_;
  SocketPath socket_;
  OnChange on_change_;  // Null once the channel is ending. No path is then reported or retried.
  const std::shared_ptr<Waker> waker_ = std::make_shared<Waker>();
  OneSided one_sided_{rails_, [this] {
                        on_change_ = nullptr;
                        alarm_.set(Time::max());
                        settle();
                      }};
  Recovery recovery_;
  Poller poller_;
  Alarm alarm_{poller_};
  Time probe_at_ = Time::max();
  uint32_t socket_events_ = 0;
  bool is_socket_ready_ = false;
  bool is_armed_ = false;

  uint8_t flags_ = PacketHeader::kExtended;
  uint8_t message_bits_ = 31;
  Peer peer_ = Peer::kUnknown;

  uint32_t lost_ = 0;
  uint32_t peer_lost_ = 0;
  uint16_t returns_ = 0;
  size_t returned_ = 0;  // The path that came back last.
  size_t carrier_ = 0;   // The path that the posted packets went on.
  bool has_changed_ = false;
  bool was_sending_ = false;
  std::string error_;
  std::optional<Failure> hangup_;

  uint64_t written_ = 0;    // Bytes.
  uint64_t posted_ = 0;     // Packets with data,
  uint64_t peer_read_ = 0;  // of which these are done with.
  pool::Deque<Packet> unread_;
  std::string bare_replay_;  // What TCP must carry first, if the peer is of an earlier release.

  uint64_t received_ = 0;  // Bytes.
  uint64_t read_ = 0;      // Packets with data.
  uint64_t reported_read_ = 0;
  bool has_news_ = false;  // The peer has yet to be told of a change of paths.
  pool::Deque<Arrival> inbox_;
};

}  // namespace

std::unique_ptr<Transport> open_rdma(std::vector<WeightedPath> paths, Fd socket, bool is_leader,
                                     OnChange on_change) {
  if (paths.empty() || paths.size() > kMaxPaths) {
    throw Failure{Code::kInvalid, "a channel has 1 to " + std::to_string(kMaxPaths) + " paths"};
  }
  return std::make_unique<Rdma>(paths, std::move(socket), is_leader, std::move(on_change));
}

}  // namespace ranklink
