// Workers, channels and groups as Python holds them. Each get() throws in a forked child.
#pragma once

#include <map>

#include "binding/pending.h"

namespace ranklink {

struct WorkerHandle {
  std::shared_ptr<Runtime> runtime;

  Worker& get() const { return runtime->worker(); }
};

struct ChannelHandle {
  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<Channel> channel;

  Channel& get() const {
    runtime->worker();
    return *channel;
  }
};

struct ProgramHandle {
  std::shared_ptr<const Program> program;
};

// The bytes that a rank gives to a collective, and gets from it.
struct Payload {
  uint64_t out = 0;
  uint64_t in = 0;
};

struct PlanHandle {
  std::shared_ptr<Recording> recording = std::make_shared<Recording>();
  std::deque<KeepAlive> keep_alives;
  std::optional<PythonBuffer> scratch;
  uint64_t collectives = 0;
  Payload payload;
};

struct GroupHandle {
  struct Shape {
    Operation operation;
    uint64_t count;
    size_t element_bytes;
    int root;
    std::string algorithm;
    auto operator<=>(const Shape&) const = default;
  };

  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<Sequencer> sequencer;
  std::unordered_map<int, int>
      rank_in_group;  // Each member's rank in this group, by its rank in the job.
  double default_timeout;
  std::map<Shape, std::shared_ptr<const Program>> programs;
  uint64_t entered = 0;
  PlanHandle* capturing = nullptr;
  std::optional<Failure> closed;

  Sequencer& get() const {
    runtime->worker();
    return *sequencer;
  }
  // Returns a failed Pending if the group is closed, and otherwise null.
  nb::object fail_if_closed(const char* operation, int peer, uint64_t tag) const;
  // Ends the group. This rank's calls fail with `own`.
  void close(const Failure& own, const Seal& seal);
  // A collective that fails takes its group's messages with it.
  void break_messages(const Failure& why);
  int size() const { return static_cast<int>(sequencer->ranks().size()); }
};

void bind_channel_transfers(nb::class_<ChannelHandle>& channel);
void bind_group(nb::module_& module);
void bind_group_messages(nb::class_<GroupHandle>& group);
void bind_collectives(nb::class_<GroupHandle>& group);

}  // namespace ranklink
