// Binds programs, recordings and groups. transfers.cpp and collectives.cpp add their calls.
#include <nanobind/stl/vector.h>

#include <set>

#include "binding/calls.h"
#include "binding/handles.h"

namespace ranklink {
namespace {

using nb::literals::operator""_a;

// A step, as Python writes it in a table.
struct Row {
  int64_t kind, after, peer, bytes;
  int64_t offsets[3][2];
};

// Each pass is a table of steps, how often to run it, and how far to move on each time.
std::vector<Pass> passes_of(nb::handle entries) {
  std::vector<Pass> passes;
  for (const nb::handle entry : entries) {
    const PythonBuffer table(entry[0], Access::kRead, {"Program", "steps"});
    Pass pass{{}, nb::cast<uint64_t>(entry[1]), nb::cast<uint64_t>(entry[2])};
    for (const Row& row :
         std::span(reinterpret_cast<Row*>(table.get().host()), table.size() / sizeof(Row))) {
      const auto at = [&](int index) {
        return AreaOffset{Area(row.offsets[index][0]), uint64_t(row.offsets[index][1])};
      };
      pass.steps.push_back({Step::Kind(row.kind), Step::After(row.after), int(row.peer),
                            uint64_t(row.bytes), at(0), at(1), at(2)});
    }
    passes.push_back(std::move(pass));
  }
  return passes;
}

void make_program(ProgramHandle* self, nb::list passes, nb::list shortcut, nb::list in_segment,
                  uint64_t variant, uint64_t scratch_bytes, uint64_t shortcut_scratch_bytes,
                  uint16_t algorithm, bool has_even_splits) {
  auto program = std::make_shared<Program>(Program{passes_of(passes), scratch_bytes, algorithm,
                                                   passes_of(shortcut), shortcut_scratch_bytes,
                                                   has_even_splits});
  if (in_segment.size() > 0) program->in_segment = {passes_of(in_segment), variant};
  new (self) ProgramHandle{std::move(program)};
}

void make_group(GroupHandle* self, WorkerHandle& worker, std::vector<int> ranks, uint64_t context,
                double default_timeout) {
  std::unordered_map<int, int> rank_in_group;
  for (const int rank : ranks) rank_in_group.emplace(rank, rank_in_group.size());
  const int own_rank = rank_in_group.at(worker.get().rank());
  auto sequencer = std::make_shared<Sequencer>(worker.get(), std::move(ranks), own_rank, context);
  new (self)
      GroupHandle{worker.runtime, std::move(sequencer), std::move(rank_in_group), default_timeout};
}

nb::object to_python(const Signature& signature) {
  return nb::make_tuple(signature.tag, signature.detail);
}

nb::object status_of(GroupHandle& self) {
  const auto status = without_gil([&] { return self.get().status(); });
  nb::object stop_reason = nb::none();
  if (const auto& found = status.stop_reason) {
    stop_reason = nb::make_tuple(found->peer, ranklink::to_python(found->failure),
                                 found->theirs ? to_python(*found->theirs) : nb::none());
  }
  return nb::make_tuple(status.number, to_python(status.signature), seconds_of(status.started),
                        status.awaited, stop_reason, status.awaits_stream);
}

uint64_t scratch_bytes(const PlanHandle& plan) {
  uint64_t most = 0;
  for (const Task& task : plan.recording->tasks) {
    if (task.program) most = std::max(most, task.program->scratch_bytes);
  }
  return most;
}

std::vector<int> peers(const PlanHandle& plan) {
  std::set<int> peers;
  for (const Task& task : plan.recording->tasks) {
    if (!task.program) continue;
    for (const auto* passes : {&task.program->passes, &task.program->shortcut}) {
      for (const Pass& pass : *passes) {
        for (const Step& step : pass.steps) {
          if (step.kind <= Step::Kind::kReduce) peers.insert(step.peer);
        }
      }
    }
  }
  return {peers.begin(), peers.end()};
}

void fail_any_source(GroupHandle& self, nb::bytes fault) {
  if (self.closed) return;
  self.runtime->worker().group_matcher().seal(kAnySource, self.sequencer->context(),
                                              from_fault(fault));
}

void close_group(GroupHandle& self, nb::bytes own, nb::bytes told) {
  self.close(from_fault(own), {from_fault(told), /*breaks=*/false});
}

void use_scratch(PlanHandle& self, nb::handle object) {
  const Argument argument{"capture", "scratch"};
  const PythonBuffer& scratch = self.scratch.emplace(object, Access::kWrite, argument);
  if (scratch.size() < scratch_bytes(self)) {
    argument.reject(
        std::to_string(scratch.size()) + " bytes",
        "at least " + std::to_string(scratch_bytes(self)) + ", the plan's scratch_bytes");
  }
  const auto overlaps = [&](const PythonBuffer& buffer) { return buffer.overlaps(scratch); };
  for (const KeepAlive& keep_alive : self.keep_alives) {
    if (overlaps(keep_alive.buffer) || std::ranges::any_of(keep_alive.operands, overlaps)) {
      argument.reject("overlapping a recorded buffer", "memory of its own");
    }
  }
  self.recording->scratch = scratch.get();
}

}  // namespace

void GroupHandle::close(const Failure& own, const Seal& seal) {
  Sequencer& target = get();
  if (closed) return;
  closed = own;
  const GilRelease released;
  target.close(own, seal);
}

void GroupHandle::break_messages(const Failure& why) {
  if (closed) return;
  if (is_subgroup(sequencer->context())) return close(why, {why, /*breaks=*/true});
  const GilRelease released;
  runtime->worker().close_default_channels(why);
}

nb::object GroupHandle::fail_if_closed(const char* operation, int peer, uint64_t tag) const {
  if (!closed) [[likely]]
    return {};
  const auto request = make_request(Op::kCollective, peer);
  request->key = tag;
  request->fail(*closed);
  return to_python(Pending::failed(runtime, request, operation));
}

void bind_group(nb::module_& module) {
  module.attr("MAX_SEGMENT_MEMBERS") = GroupSegment::kMaxMembers;
  module.attr("SLOT_BYTES") = GroupSegment::kSlotBytes;
  module.attr("SLOT_HEADER_BYTES") = GroupSegment::kHeaderBytes;
  nb::class_<ProgramHandle>(module, "Program")
      .def("__init__", &make_program, "passes"_a, "shortcut"_a, "in_segment"_a, "variant"_a,
           "scratch_bytes"_a, "shortcut_scratch_bytes"_a, "algorithm"_a, "has_even_splits"_a);
  nb::class_<PlanHandle>(module, "Recording")
      .def(nb::init<>())
      .def_prop_ro("scratch_bytes", &scratch_bytes)
      .def_prop_ro("peers", &peers)
      .def("use_scratch", &use_scratch)
      .def_prop_ro("length", [](PlanHandle& self) { return self.recording->tasks.size(); })
      .def("add_wait", [](PlanHandle& self, size_t task) {
        self.recording->tasks.push_back({.kind = Task::Kind::kWait, .awaited = task});
      });

  nb::class_<GroupHandle> group(module, "Group");
  bind_group_messages(group);
  bind_collectives(group);
  group.def("__init__", &make_group)
      .def_prop_ro("id", [](GroupHandle& self) { return self.sequencer->id(); })
      .def(
          "capture", [](GroupHandle& self, PlanHandle* plan) { self.capturing = plan; },
          "recording"_a.none())
      .def_prop_ro(
          "uses_segment",
          [](GroupHandle& self) { return without_gil([&] { return self.get().uses_segment(); }); })
      .def("is_busy", forwarded<GroupHandle>(&Sequencer::is_busy))
      .def("status", &status_of)
      .def("fail_unstarted", with_fault<GroupHandle>(&Sequencer::fail_unstarted))
      .def("abort", with_fault<GroupHandle>(&Sequencer::abort))
      .def("fail_any_source", &fail_any_source)
      .def("break_messages",
           [](GroupHandle& self, nb::bytes fault) { self.break_messages(from_fault(fault)); })
      .def("close", &close_group);
}

}  // namespace ranklink
