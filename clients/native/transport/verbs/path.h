#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <thread>

#include "base/clock.h"
#include "transport/verbs/addressing.h"
#include "transport/verbs/packet.h"
#include "transport/verbs/shared_queues.h"
#include "transport/verbs/verbs.h"

namespace ranklink {

// The queue pairs of one path. The first carries packets, and all carry RDMA reads and writes. A
// verb that fails sets error() and throws nothing.
class Path final : public RdmaPath {
 public:
  static constexpr size_t kBounceBytes = SharedQueues::kBounceBytes;

  // Registered memory for a small transfer to pass through.
  struct Bounce {
    Buffer buffer;
    uint32_t key;
  };

  explicit Path(const PathSettings& settings);
  ~Path() override;
  // New queue pairs on the same port and GID. Any thread may call this. Throws if the port is down.
  std::shared_ptr<Path> renewed() const;

  QueueAddress address() const override;
  void connect(const QueueAddress& peer) override;
  void fail(const std::string& reason) override;
  // The peer's reads and writes fail from now on, whatever keys it has. Packets still arrive.
  void refuse_access();
  void set_waker(std::shared_ptr<Waker> waker);

  const PathSettings& settings() const { return settings_; }
  const std::shared_ptr<Device>& device() const { return device_; }
  size_t queue_count() const { return queues_.size(); }
  // How many work requests each queue pair has room for, beside packets and a probe.
  size_t transfer_depth() const { return depth_ - packet_depth() - 1; }
  uint32_t largest_message() const { return largest_message_; }
  uint32_t largest_inline() const { return largest_inline_; }
  bool can_read() const { return can_read_; }
  bool has_failed() const { return !reason_.empty(); }
  std::string error() const;

  // All callers get the same one, for as long as any keeps it. Null if the NIC has none free.
  std::shared_ptr<Bounce> bounce();
  // One byte that a read may overwrite.
  ibv_sge scratch() const;

  size_t packets_in_flight() const { return in_flight_.size(); }
  bool is_idle() const { return signalled_ == 0; }
  // False if there is no room. A completion then makes some.
  bool send(const PacketHeader& header, std::string_view payload);
  // Posts the work requests as one list, of which only the last gives a completion.
  void post_chain(uint32_t queue, std::span<ibv_send_wr> chain);
  // If the path is idle, posts an empty write on each queue pair. The peer's NIC answers by itself.
  void probe();

  // Calls `handle` with each successful completion. Returns whether there were any, failed ones
  // included.
  template <class Handler>
  bool poll(Handler handle) {
    if (!shared_) return false;
    batch_.clear();
    shared_->collect(member_, batch_, reason_);
    for (Completion& completion : batch_) {
      if (account(completion)) handle(completion);
    }
    return !batch_.empty();
  }

  // Stops the queue pairs, waits for what was posted to be flushed, and frees them. After this
  // the NIC touches no memory for this path.
  template <class Handler>
  void drain(Handler handle) {
    if (!stop()) return;
    for (const Time start = Clock::now(); is_flushing(Clock::now() - start);) {
      if (!poll(handle)) std::this_thread::sleep_for(kDrainPause);
    }
    poll(handle);
    close();
  }

  void request_event() { shared_->request_event(); }

 private:
  static constexpr Duration kDrainPause = 20us;

  size_t packet_depth() const;
  void make_queues();
  ibv_qp* make_queue(ibv_cq* completions, size_t receives);
  void post(uint32_t queue, ibv_send_wr& first, const char* what);
  bool account(const Completion& completion);
  void release_oldest_slot();
  bool stop();
  bool is_flushing(Duration waited);
  void close();

  const PathSettings settings_;
  const std::shared_ptr<Device> device_;
  const Addressing addressing_;
  const uint32_t largest_message_;
  const unsigned fork_depth_ = fork_depth();
  std::optional<GidBytes> peer_gid_;
  bool is_connected_ = false;
  bool can_read_ = false;
  bool refuses_access_ = false;
  size_t depth_ = 0;
  uint32_t largest_inline_ = 0;
  std::string reason_;

  std::shared_ptr<SharedQueues> shared_;  // Null once the path is closed.
  SharedQueues::Member member_;
  // Slot 0 lets the path send when other paths have all the shared ones. Any others receive.
  std::optional<Slots> slots_;
  bool is_slot_free_ = true;
  std::vector<Owned<ibv_qp>> queues_;
  std::weak_ptr<Bounce> bounce_;
  pool::Deque<std::byte*> in_flight_;  // Each packet's slot, or null if it is inline.
  size_t signalled_ = 0;
  bool has_failed_work_ = false;
  std::vector<Completion> batch_;
};

}  // namespace ranklink
