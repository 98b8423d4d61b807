// Finds out whether two ports reach each other, on a queue pair that carries nothing else.
#include <thread>

#include "base/clock.h"
#include "transport/verbs/addressing.h"

namespace ranklink {
namespace {

constexpr Duration kAnswerTimeout = 3s;
constexpr Duration kAnswerPause = 1ms;

// The NIC resends every 0.54 s, and does not give up before kAnswerTimeout.
PathSettings with_quick_retries(PathSettings settings) {
  settings.timeout = 17;
  settings.retry_count = 6;
  return settings;
}

class EmptySend final : public ReachabilityCheck {
 public:
  explicit EmptySend(const PathSettings& settings)
      : device_(Device::open(settings.device)), addressing_(with_quick_retries(settings), device_) {
    const Library& api = verbs();
    const std::string cannot = "cannot make a queue on " + settings.device;
    completions_ = own(api.ibv_create_cq(device_->context(), 2, nullptr, nullptr, 0),
                       api.ibv_destroy_cq, cannot);
    ibv_qp_init_attr wanted{
        .send_cq = completions_.get(),
        .recv_cq = completions_.get(),
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC};
    queue_ = own(api.ibv_create_qp(device_->domain(), &wanted), api.ibv_destroy_qp, cannot);
    ibv_recv_wr work = {}, *refused;
    if ((errno = addressing_.initialize(queue_.get())) ||
        (errno = ibv_post_recv(queue_.get(), &work, &refused))) {
      throw verbs_failure(cannot);
    }
  }

  QueueAddress address() const override {
    QueueAddress address = addressing_.address();
    address.numbers = {queue_->qp_num};
    return address;
  }

  // The earlier end's send is dropped, since its peer is not ready. So the peer's send counts as
  // an answer too, and neither end waits for a resend.
  std::string run(const QueueAddress& peer) override {
    if (auto error = addressing_.connect(queue_.get(), peer, peer.numbers.at(0)); !error.empty()) {
      return error;
    }
    ibv_send_wr work{.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *refused;
    if (const int error = ibv_post_send(queue_.get(), &work, &refused)) {
      return "cannot post a send (" + describe_errno(error) + ")";
    }
    const Time deadline = Clock::now() + kAnswerTimeout;
    for (ibv_wc done;; std::this_thread::sleep_for(kAnswerPause)) {
      const bool is_late = Clock::now() >= deadline;
      const int count = ibv_poll_cq(completions_.get(), 1, &done);
      if (count > 0 && done.status == IBV_WC_SUCCESS) return "";
      if (count != 0 || is_late) return "no answer came";
    }
  }

 private:
  const std::shared_ptr<Device> device_;
  const Addressing addressing_;
  Owned<ibv_cq> completions_;
  Owned<ibv_qp> queue_;
};

}  // namespace

std::unique_ptr<ReachabilityCheck> make_reachability_check(const PathSettings& settings) {
  return std::make_unique<EmptySend>(settings);
}

}  // namespace ranklink
