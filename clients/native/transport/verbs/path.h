#pragma once

#include <optional>
#include <span>

#include "base/clock.h"
#include "transport/verbs/addressing.h"
#include "transport/verbs/device.h"
#include "transport/verbs/verbs.h"

namespace ranklink {

// The queue pairs, completion queue and buffers of one path. The first queue pair carries packets,
// and all carry RDMA reads and writes. A verb that fails sets error() and throws nothing.
class Path final : public RdmaPath {
 public:
  static constexpr size_t kSlotBytes = 4096;
  static constexpr size_t kSendSlots = 32;
  // The extra slots take packets that carry no data, and so need no credit.
  static constexpr size_t kReceiveSlots = kSendSlots + 8;
  static constexpr size_t kBounceBytes = 32 << 10;
  // How a send queue is divided. The packets' share fits a whole replay on top of those in flight.
  static constexpr size_t kPacketDepth = 2 * kSendSlots;
  static constexpr size_t kOneSidedDepth = 256;

  struct Completion {
    enum Kind { kReceived, kSent, kChain, kUnsignalled } kind;
    uint32_t index;  // A receive slot, or a chain's queue pair.
    uint32_t bytes;
  };

  explicit Path(const PathSettings& settings);
  ~Path() override {
    drain([](const Completion&) {});
  }

  QueueAddress address() const override;
  void connect(const QueueAddress& peer) override;

  const std::shared_ptr<Device>& device() const { return device_; }
  size_t queue_count() const { return queues_.size(); }
  uint32_t largest_message() const { return port_.max_msg_sz; }
  uint32_t largest_inline() const { return largest_inline_; }
  const std::string& error() const { return error_; }
  void fail(const std::string& reason) override;
  // Fails if the port is down while there is work in flight, which a driver may never complete.
  void check_port();

  // These stay valid after drain(). Send slot kSendSlots is for packets with no data.
  std::byte* send_slot(size_t slot) const { return memory_.get() + slot * kSlotBytes; }
  std::byte* receive_slot(size_t slot) const { return send_slot(kSendSlots + 1 + slot); }
  Buffer bounce() const { return host_buffer(receive_slot(kReceiveSlots), kBounceBytes); }
  uint32_t local_key() const { return registration_->local_key(); }

  size_t packets_in_flight() const { return packets_in_flight_; }
  void send(size_t slot, uint32_t bytes);
  void receive_into(uint32_t slot);
  // Posts the work requests as one list, of which only the last gives a completion.
  void post_chain(uint32_t queue, std::span<ibv_send_wr> chain);

  // Calls `handle` with each successful completion. Returns whether there were any, failed ones
  // included. It empties the queue, since the last may be the peer's final packet.
  template <class Handler>
  bool poll(Handler handle) {
    std::array<ibv_wc, 32> batch;
    for (size_t total = 0;;) {
      const size_t count = take(batch);
      for (const ibv_wc& completion : std::span(batch.data(), count)) {
        if (const auto good = account(completion)) handle(*good);
      }
      total += count;
      if (count < batch.size()) return total > 0;
    }
  }

  // Stops the queue pairs, waits for what was posted to be flushed, and frees them. After this
  // the NIC touches no memory for this path.
  template <class Handler>
  void drain(Handler handle) {
    if (!stop()) return;
    const Time deadline = Clock::now() + kDrainTimeout;
    while (poll(handle) || (signalled_ > 0 && Clock::now() < deadline)) continue;
    close();
  }

  int fd() const { return events_->fd; }
  void request_event();
  void clear_events();

 private:
  // A NIC that has hung flushes nothing. Destroying its queue pairs still stops it.
  static constexpr Duration kDrainTimeout = 100ms;
  static constexpr size_t kBytes = (kSendSlots + 1 + kReceiveSlots) * kSlotBytes + kBounceBytes;

  ibv_qp* make_queue(bool takes_packets);
  void check(int error, const char* what);
  size_t take(std::span<ibv_wc> batch);
  std::optional<Completion> account(const ibv_wc& completion);
  bool stop();
  void close();

  const PathSettings settings_;
  const std::shared_ptr<Device> device_;
  const ibv_port_attr port_;
  const Addressing addressing_;
  const unsigned depth_ = fork_depth();
  uint32_t largest_inline_ = 0;
  std::string error_;
  size_t packets_in_flight_ = 0;
  size_t signalled_ = 0;

  const std::unique_ptr<std::byte[]> memory_{new std::byte[kBytes]};
  std::optional<Registration> registration_;
  Owned<ibv_comp_channel> events_;
  Owned<ibv_cq> completions_;
  std::vector<Owned<ibv_qp>> queues_;
};

}  // namespace ranklink
