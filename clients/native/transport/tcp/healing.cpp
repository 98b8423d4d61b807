// The stream is cut into records, and each record's header acknowledges what its sender has read.
// Bytes stay in a log until they are acknowledged. On a new connection each end first says how far
// it has read, and the other sends its log from there.
//
// The kernel's acknowledgements would not do. They are late, and they also cover bytes that a layer
// in between goes on to reject.
#include "transport/tcp/healing.h"

#include <array>

#include "base/failure.h"
#include "base/fd.h"
#include "transport/tcp/replay_log.h"

namespace ranklink {
namespace {

struct RecordHeader {
  static constexpr uint32_t kAsks = 1;  // For an acknowledgement, once the record has been read.
  static constexpr uint32_t kEnds = 2;  // The sender is hanging up for good.

  uint32_t size;
  uint32_t flags;
  uint64_t read;
};
static_assert(sizeof(RecordHeader) == 16);

// An acknowledgement cannot leave in the middle of a record.
constexpr uint64_t kMaxRecordBytes = 4 << 20;
// Copies wait for traffic in the other direction to acknowledge them, until there are this many.
constexpr uint64_t kAskAfterBytes = 512 << 10;
// No record starts while the log has this much memory. It is above what eager messages can take.
constexpr uint64_t kMaxLogMemory = 8 << 20;
// With borrowed bytes. It fills a 100 Gb/s path whose round trip takes 2.5 ms.
constexpr uint64_t kMaxLogBytes = 32 << 20;
// Bounds how long a peer that sends only empty records holds the channel's lock.
constexpr int kMaxHeadersPerRead = 8192;

class HealingStream final : public Transport, public Healing {
 public:
  HealingStream(std::unique_ptr<Transport> connection, bool is_first, HealingReports reports)
      : connection_(std::move(connection)), reports_(std::move(reports)) {
    if (!is_first) start_resuming();
  }

  // Without a last record, the peer would take the hang-up for a fault of the network.
  ~HealingStream() override {
    if (!connection_ || lost_ || depth_ != fork_depth()) return;
    if (out_.left > 0 || (out_.header_left > 0 && out_.header_left < sizeof(RecordHeader))) return;
    begin_record(0, RecordHeader::kEnds);
    send({});
  }

  size_t write(std::span<const Buffer> pieces) override { return write(pieces, {}); }

  size_t write(std::span<const Buffer> pieces, const LentPieces& lent) override {
    if (lost_) return 0;
    if (is_behind()) [[unlikely]]
      replay();
    uint64_t size = 0;
    for (const Buffer& piece : pieces) size += piece.size;
    if (is_behind()) [[unlikely]] {
      // The peer may be frozen, and an eager send must not wait for it.
      size = std::min(size, room());
    } else {
      if (!out_.is_open()) {
        if ((size = std::min(size, room())) == 0) return 0;
        const bool asks = lent.any() || sent_ + size - asked_ >= kAskAfterBytes;
        begin_record(size, asks ? RecordHeader::kAsks : 0);
      }
      size = send(pieces);
    }
    // The copies come last, so that they overlap with the peer's reading.
    uint64_t left = size;
    for (size_t index = 0; left > 0; ++index) {
      const Buffer piece = pieces[index].slice(0, std::min(left, pieces[index].size));
      lent[index] ? log_.borrow(piece) : log_.copy(piece);
      left -= piece.size;
    }
    return size;
  }

  bool flush() override {
    if (!has_output()) return false;
    if (is_behind()) return replay();
    if (!out_.is_open()) begin_record(0, 0);
    send({});
    return out_.header_left == 0;
  }

  size_t read(Sink& sink, size_t size) override {
    if (!lost_) {
      try {
        return read_record(sink, size);
      } catch (const Failure& why) {
        if (why.code != Code::kHangup && why.code != Code::kCut) throw;
        lost_ = why;
        if (may_heal_) reports_.on_lost(why.text);
      }
    }
    if (!may_heal_) throw *lost_;
    return 0;
  }

  uint64_t returned() const override { return std::max(log_.start(), copied_to_); }

  void return_all() override {
    log_.copy_borrowed();
    copied_to_ = log_.end();
  }

  bool is_disconnected() const override { return lost_ && may_heal_; }
  void stop() override { may_heal_ = false; }

  void take_connection(Healing& successor) override {
    connection_ = std::move(static_cast<HealingStream&>(successor).connection_);
    start_resuming();
  }

  // The peer reads a connection to its end before it takes another.
  bool delivered() override {
    return log_.start() == log_.end() || (!is_behind() && connection_->delivered());
  }

  Silence silence() override { return lost_ ? Silence{} : connection_->silence(); }

  int fd() const override { return connection_->fd(); }
  void on_event() override { connection_->on_event(); }
  uint32_t start_polling() override { return lost_ ? 0 : connection_->start_polling(); }

  uint32_t stop_polling(bool writing) override {
    if (lost_) return 0;
    return connection_->stop_polling(has_output() || (writing && (out_.left > 0 || room() > 0)));
  }

  bool is_armed() const override { return lost_ || (!has_output() && connection_->is_armed()); }

  size_t eager_limit() const override { return connection_->eager_limit(); }
  Healing* healing() override { return this; }

 private:
  // The record that is being written or read.
  struct Record {
    RecordHeader header = {};
    size_t header_left = 0;
    uint64_t left = 0;

    bool is_open() const { return header_left > 0 || left > 0; }
    Buffer rest_of_header() const {
      return host_buffer(&header, sizeof header).after(sizeof header - header_left);
    }
  };

  void start_resuming() {
    lost_.reset();
    in_ = {};
    is_resuming_ = true;
    begin_record(0, 0);
  }

  // Whether the log has bytes that this connection has yet to carry, or may have.
  bool is_behind() const { return is_resuming_ || sent_ < log_.end(); }

  // Whether there is something to write besides new bytes.
  bool has_output() const {
    if (lost_) return false;
    return out_.header_left > 0 || (!is_resuming_ && sent_ < log_.end()) ||
           (is_asked_ && out_.left == 0);
  }

  // A record that had to wait for room half-way would hold up the acknowledgements that make room.
  uint64_t room() const {
    if (log_.allocated() >= kMaxLogMemory) return 0;
    return std::min(kMaxRecordBytes, kMaxLogBytes - (log_.end() - log_.start()));
  }

  void begin_record(uint64_t size, uint32_t flags) {
    out_ = {{static_cast<uint32_t>(size), flags, read_}, sizeof(RecordHeader), size};
    is_asked_ = false;
    if (flags & RecordHeader::kAsks) asked_ = sent_ + size;
  }

  // Writes more of the open record. Returns how many bytes of the pieces that took.
  size_t send(std::span<const Buffer> pieces) {
    std::array<Buffer, kMaxPieces> all;
    size_t count = 0;
    if (out_.header_left > 0) all[count++] = out_.rest_of_header();
    Source source(pieces);
    for (uint64_t left = out_.left; left > 0 && count < all.size() && !source.empty();) {
      all[count] = source.next(left);
      left -= all[count++].size;
    }
    const size_t written = connection_->write({all.data(), count});
    const size_t size = written - std::min(written, out_.header_left);
    out_.header_left -= written - size;
    out_.left -= size;
    sent_ += size;
    return size;
  }

  bool replay() {
    if (is_resuming_) {
      if (out_.header_left > 0) send({});
      return false;
    }
    if (!out_.is_open()) {
      begin_record(std::min(log_.end() - sent_, kMaxRecordBytes), RecordHeader::kAsks);
    }
    return send(log_.from(sent_, kMaxPieces)) > 0;
  }

  size_t read_record(Sink& sink, size_t size) {
    for (int reads = 0; in_.header_left > 0 || in_.left == 0; ++reads) {
      if (in_.header_left == 0) in_.header_left = sizeof(RecordHeader);
      Sink header(in_.rest_of_header());
      const size_t got =
          reads < kMaxHeadersPerRead ? connection_->read(header, in_.header_left) : 0;
      if (got == 0) return 0;
      if ((in_.header_left -= got) == 0) on_header(in_.header);
    }
    const size_t got = connection_->read(sink, std::min(size, in_.left));
    read_ += got;
    if ((in_.left -= got) == 0 && (in_.header.flags & RecordHeader::kAsks)) is_asked_ = true;
    return got;
  }

  void on_header(const RecordHeader& header) {
    const bool is_in_log = header.read >= log_.start() && header.read <= sent_;
    if (is_in_log) log_.drop_before(header.read);
    if (header.flags & RecordHeader::kEnds) {
      stop();
      throw Failure{Code::kHangup, "its connection closed"};
    }
    require(is_in_log, "a record acknowledges bytes that were not sent");
    in_.left = header.size;
    asked_ = std::max(asked_, header.read);
    if (std::exchange(is_resuming_, false)) {
      sent_ = asked_ = header.read;
      reports_.on_resumed();
    }
  }

  std::unique_ptr<Transport> connection_;
  const HealingReports reports_;
  const unsigned depth_ = fork_depth();
  std::optional<Failure> lost_;  // Why the connection has failed.
  bool may_heal_ = true;
  bool is_resuming_ = false;  // The peer has yet to say how far it has read.

  ReplayLog log_;
  Record out_;
  uint64_t sent_ = 0;
  uint64_t asked_ = 0;      // The bytes up to here are acknowledged, or soon will be.
  uint64_t copied_to_ = 0;  // The log borrows nothing before this.

  Record in_;
  uint64_t read_ = 0;
  bool is_asked_ = false;
};

}  // namespace

std::unique_ptr<Transport> open_healing(std::unique_ptr<Transport> connection, bool is_first,
                                        HealingReports reports) {
  return std::make_unique<HealingStream>(std::move(connection), is_first, std::move(reports));
}

}  // namespace ranklink
