#include "collective/device_steps.h"

namespace ranklink {

DeviceSteps::Input DeviceSteps::load(Buffer buffer) {
  if (!buffer.is_on_device()) return {{buffer}};
  Chunk chunk = device_.copier().pool().take(buffer.size);
  return {chunk, device_.copier().download(chunk, buffer)};
}

void DeviceSteps::start(const Task& task, Step::Kind kind, Buffer target, Buffer left,
                        Buffer right) {
  Running step{&task, kind, target};
  if (kind == Step::Kind::kCopy && target.is_on_device() && left.is_on_device()) {
    step.store = device_.copier().copy_within(target, left);
  } else {
    step.left = load(kind == Step::Kind::kDivide ? target : left);
    if (kind == Step::Kind::kCombine) step.right = load(right);
  }
  running_.push_back(std::move(step));
}

void DeviceSteps::start_reduction(const Task& task, const RequestPtr& receive, Buffer target,
                                  Buffer left) {
  const Chunk arriving = device_.copier().pool().take(target.size);
  receive->whole = {arriving.buffer};
  running_.push_back({&task, Step::Kind::kReduce, target, load(left), {arriving}, receive});
}

// A schedule takes every step but a reduction to have ended when the next one starts.
bool DeviceSteps::allow(Step::After after) {
  for (size_t index = running_.size(); index-- > 0;) {
    if (advance(running_[index])) running_.erase(running_.begin() + index);
  }
  return running_.empty() || (after == Step::After::kNothing && running_.back().receive);
}

// Returns whether the step has ended. The sequencer itself sees a receive that has failed.
bool DeviceSteps::advance(Running& step) {
  if (!step.store) {
    for (const Input* input : {&step.left, &step.right}) {
      if (input->load && !device_.has_succeeded(*input->load)) return false;
    }
    if (step.receive && !step.receive->done()) return false;
    if (!step.receive || !step.receive->failure) compute(step);
  }
  return !step.store || device_.has_succeeded(*step.store);
}

void DeviceSteps::compute(Running& step) {
  const uint64_t size = step.target.size;
  const Buffer left = step.left.host.buffer;
  const Chunk result = !step.target.is_on_device() ? Chunk{step.target}
                       : step.left.load            ? step.left.host
                                                   : device_.copier().pool().take(size);
  if (step.kind == Step::Kind::kCopy) {
    copy_bytes(result.buffer, left);
  } else if (step.kind == Step::Kind::kDivide) {
    divide(step.task->dtype, result.buffer.host(), size, step.task->divisor);
  } else {
    step.task->kernel(result.buffer.host(), left.host(), step.right.host.buffer.host(), size);
  }
  if (step.target.is_on_device()) step.store = device_.copier().upload(step.target, result);
}

}  // namespace ranklink
