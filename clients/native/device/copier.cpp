#include "device/copier.h"

#include <algorithm>
#include <unordered_map>

#include "base/process.h"

namespace ranklink {
namespace {

// How many unfinished copies touch each tensor.
struct TensorUses {
  std::mutex mutex;
  std::unordered_map<uint32_t, int> counts;

  static void add(const DeviceCopy& copy, int change) {
    auto& self = per_process<TensorUses>();
    std::lock_guard lock(self.mutex);
    for (const Buffer& end : {copy.into, copy.from}) {
      if (end.is_on_device() && (self.counts[end.tensor] += change) == 0) {
        self.counts.erase(end.tensor);
      }
    }
  }
};

}  // namespace

bool Copier::is_in_use(uint32_t tensor) {
  auto& uses = per_process<TensorUses>();
  std::lock_guard lock(uses.mutex);
  return uses.counts.contains(tensor);
}

DeviceCopyPtr Copier::upload(Buffer into, Chunk from) {
  const Buffer source = from.buffer;
  return submit(into.slice(0, source.size), source, std::move(from), SideStream::kIn);
}

DeviceCopyPtr Copier::download(Chunk into, Buffer from, SideStream stream) {
  const Buffer target = into.buffer.slice(0, from.size);
  return submit(target, from, std::move(into), stream);
}

DeviceCopyPtr Copier::copy_within(Buffer into, Buffer from) {
  return submit(into, from, {}, SideStream::kIn);
}

DeviceCopyPtr Copier::submit(Buffer into, Buffer from, Chunk host, SideStream stream) {
  auto copy = std::make_shared<DeviceCopy>(into, from, std::move(host), stream);
  std::lock_guard lock(mutex_);
  if (from.size == 0 || stopped_) {
    copy->finish(from.size == 0 ? std::nullopt : stopped_);
    return copy;
  }
  TensorUses::add(*copy, +1);
  queued_.push_back(copy);
  has_queued_ = true;
  if (assistants_ == 0) changed_.notify_one();
  return copy;
}

std::vector<DeviceCopyPtr> Copier::take(Time deadline) {
  std::unique_lock lock(mutex_);
  const auto can_take = [&] { return !queued_.empty() && assistants_ == 0; };
  changed_.wait_until(lock, deadline, [&] { return can_take() || is_woken_; });
  is_woken_ = false;
  if (!can_take()) return {};
  std::vector<DeviceCopyPtr> copies(queued_.begin(), queued_.end());
  queued_.clear();
  has_queued_ = false;
  running_ += copies.size();
  return copies;
}

void Copier::wake() {
  std::lock_guard lock(mutex_);
  is_woken_ = true;
  changed_.notify_one();
}

void Copier::finish(std::span<const DeviceCopyPtr> copies, const std::optional<Failure>& why) {
  {
    std::lock_guard lock(mutex_);
    running_ -= copies.size();
  }
  std::vector<std::shared_ptr<DeviceWaiter>> waiters;
  for (const DeviceCopyPtr& copy : copies) {
    TensorUses::add(*copy, -1);
    auto waiter = copy->finish(why);
    if (waiter && std::ranges::count(waiters, waiter) == 0) waiters.push_back(std::move(waiter));
  }
  for (const auto& waiter : waiters) waiter->resume();
}

void Copier::stop(const Failure& why) {
  std::unique_lock lock(mutex_);
  stopped_ = why;
  const std::vector<DeviceCopyPtr> copies(queued_.begin(), queued_.end());
  queued_.clear();
  running_ += copies.size();
  lock.unlock();
  finish(copies, why);
}

Copier::Assistance::Assistance(Copier& copier) : copier_(copier) {
  std::lock_guard lock(copier_.mutex_);
  ++copier_.assistants_;
}

Copier::Assistance::~Assistance() {
  std::lock_guard lock(copier_.mutex_);
  if (--copier_.assistants_ == 0 && !copier_.queued_.empty()) copier_.changed_.notify_one();
}

DeviceCopyPtr Copier::Assistance::take(const std::function<bool(const DeviceCopy&)>& suits) {
  std::lock_guard lock(copier_.mutex_);
  auto& queued = copier_.queued_;
  if (copier_.running_ > 0 || queued.empty() || !suits(*queued.front())) return nullptr;
  DeviceCopyPtr copy = std::move(queued.front());
  queued.pop_front();
  copier_.has_queued_ = !queued.empty();
  ++copier_.running_;
  return copy;
}

}  // namespace ranklink
