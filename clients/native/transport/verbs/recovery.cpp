#include "transport/verbs/recovery.h"

#include <cstring>
#include <random>

#include "base/process.h"

namespace ranklink {
namespace {

constexpr Duration kFirstPause = 1s, kLongestPause = 64s;
// A path that fails again within this time is flapping, and its pause keeps growing.
constexpr Duration kStableAfter = 60s;
constexpr Duration kTrialTimeout = 3s;

// Queue pair numbers follow it. An answer with none refuses.
struct RenewalMessage {
  uint32_t path;
  GidBytes gid;
  uint32_t lid, mtu, first_packet, reads, needs_grh;
};

QueueAddress address_in(const RenewalMessage& head, std::string_view numbers) {
  QueueAddress address{.gid = head.gid,
                       .lid = int(head.lid),
                       .mtu = int(head.mtu),
                       .numbers = std::vector<uint32_t>(numbers.size() / sizeof(uint32_t)),
                       .first_packet = head.first_packet,
                       .reads = int(head.reads),
                       .needs_grh = head.needs_grh != 0};
  numbers.copy(reinterpret_cast<char*>(address.numbers.data()),
               address.numbers.size() * sizeof(uint32_t));
  return address;
}

std::shared_ptr<Path> connected(std::shared_ptr<Path> path, const QueueAddress& peer) {
  path->connect(peer);
  return path->has_failed() ? nullptr : path;
}

}  // namespace

Recovery::Recovery(const std::vector<OneSided::Rail>& rails, bool is_leader,
                   std::shared_ptr<Waker> waker, std::function<void(std::string_view)> send)
    : rails_(rails),
      is_leader_(is_leader),
      waker_(std::move(waker)),
      send_(std::move(send)),
      back_offs_(rails.size()) {}

void Recovery::on_lost(size_t index) {
  if (Clock::now() - back_offs_[index].returned_at > kStableAfter) back_offs_[index].pause = {};
  back_off(index);
}

// The random part spreads the trials of the many channels that one NIC takes down.
void Recovery::back_off(size_t index) {
  BackOff& state = back_offs_[index];
  state.pause = std::clamp(2 * state.pause, kFirstPause, kLongestPause);
  state.retry_at = Clock::now() + state.pause + state.pause * (std::random_device()() % 256) / 1024;
}

Time Recovery::due(uint32_t lost) const {
  if (is_leader_ && step_ == Step::kTrying) return deadline_;
  Time earliest = Time::max();
  if (!is_leader_ || step_ != Step::kIdle) return earliest;
  for (size_t index = 0; index < rails_.size(); ++index) {
    if (lost >> index & 1) earliest = std::min(earliest, back_offs_[index].retry_at);
  }
  return earliest;
}

void Recovery::on_time(uint32_t lost) {
  const Time due_at = due(lost);
  if (Clock::now() < due_at) return;
  if (step_ == Step::kTrying) return give_up();
  for (index_ = 0; !(lost >> index_ & 1) || back_offs_[index_].retry_at != due_at;) ++index_;
  start(Step::kMaking, [old = rails_[index_].path] { return old->renewed(); });
}

void Recovery::start(Step step, std::function<std::shared_ptr<Path>()> work) {
  step_ = step;
  task_ = std::make_shared<Task>();
  try {
    std::thread([task = task_, work = std::move(work), waker = waker_] {
      become_background_thread("ranklink-path");
      try {
        task->path = work();
      } catch (const Failure&) {
      } catch (const std::bad_alloc&) {
      }
      task->is_done = true;
      waker->wake();
    }).detach();
  } catch (const std::system_error&) {
    task_->is_done = true;
  }
}

void Recovery::on_message(std::string_view message) {
  const bool is_expected = is_leader_ ? step_ == Step::kProposed : !task_;
  require(is_expected && message_.empty() && message.size() >= sizeof(RenewalMessage),
          "a control packet is out of turn");
  message_ = message;
}

bool Recovery::advance(uint32_t lost) {
  if (!message_.empty()) read_message(lost);
  if (task_ && task_->is_done) on_task_done();
  if (!is_leader_ || step_ != Step::kTrying) return false;
  if (!path_->has_failed()) return path_->is_idle();
  give_up();
  return false;
}

void Recovery::read_message(uint32_t lost) {
  const std::string message = std::exchange(message_, {});
  RenewalMessage head;
  std::memcpy(&head, message.data(), sizeof head);
  const QueueAddress peer = address_in(head, std::string_view(message).substr(sizeof head));
  require(
      head.path < rails_.size() && (lost >> head.path & 1) && (!is_leader_ || head.path == index_),
      "a control packet names the wrong path");
  index_ = head.path;
  // A new proposal means that the last trial has failed.
  auto path = std::exchange(path_, nullptr);
  if (is_leader_) return start(Step::kConnecting, [path, peer] { return connected(path, peer); });
  start(Step::kConnecting,
        [old = rails_[index_].path, peer] { return connected(old->renewed(), peer); });
}

void Recovery::on_task_done() {
  path_ = std::move(std::exchange(task_, nullptr)->path);
  if (!is_leader_ || (path_ && step_ == Step::kMaking)) tell_peer();
  if (!path_) return give_up();
  step_ = step_ == Step::kMaking ? Step::kProposed : Step::kTrying;
  if (step_ != Step::kTrying) return;
  path_->set_waker(waker_);
  deadline_ = Clock::now() + kTrialTimeout;
  if (is_leader_) path_->probe();
  path_->request_event();
}

void Recovery::tell_peer() {
  const QueueAddress mine = path_ ? path_->address() : QueueAddress{};
  const RenewalMessage head{uint32_t(index_),   mine.gid,          uint32_t(mine.lid),
                            uint32_t(mine.mtu), mine.first_packet, uint32_t(mine.reads),
                            mine.needs_grh};
  std::string message(reinterpret_cast<const char*>(&head), sizeof head);
  for (const uint32_t& number : mine.numbers) {
    message.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  send_(message);
}

void Recovery::give_up() {
  path_ = nullptr;
  step_ = Step::kIdle;
  back_off(index_);
}

std::shared_ptr<Path> Recovery::take_trial() {
  step_ = Step::kIdle;
  back_offs_[index_].returned_at = Clock::now();
  return std::exchange(path_, nullptr);
}

}  // namespace ranklink
