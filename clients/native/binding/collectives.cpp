// The calls that start collectives. Each checks its arguments, and asks Python for a program only
// the first time that it sees a shape.

#include "base/dtype.h"
#include "binding/handles.h"
#include "binding/operands.h"

namespace ranklink {
namespace {

using nb::literals::operator""_a;

constexpr size_t kMaxPrograms = 1024;

// How an operation names its arguments, and which of its buffers has a part for every rank.
struct Prototype {
  const char* name;
  const char* output;
  const char* input = nullptr;
  const char* root = nullptr;
  enum Whole { kNeither, kOutput, kInput } whole = kNeither;
  bool reduces = false;
};

constexpr Prototype kPrototypes[] = {
    {"barrier", nullptr},
    {"all_reduce", "buffer", nullptr, nullptr, Prototype::kNeither, true},
    {"reduce", "buffer", nullptr, "dst", Prototype::kNeither, true},
    {"broadcast", "buffer", nullptr, "src"},
    {"all_gather", "out", "part", nullptr, Prototype::kOutput},
    {"reduce_scatter", "part", "whole", nullptr, Prototype::kInput, true},
    {"gather", "out", "part", "dst", Prototype::kOutput},
    {"scatter", "part", "whole", "src", Prototype::kInput},
    {"all_to_all", "out", "data"},
};

std::string_view text_of(nb::handle value) {
  Py_ssize_t size = 0;
  const char* text =
      PyUnicode_Check(value.ptr()) ? PyUnicode_AsUTF8AndSize(value.ptr(), &size) : "";
  if (!text) PyErr_Clear();
  return text ? std::string_view(text, size) : "";
}

ReduceOp reduce_op(nb::handle value, Argument argument) {
  constexpr std::string_view kNames[] = {"sum", "prod", "min", "max", "avg", "band", "bor", "bxor"};
  auto found = std::ranges::find(kNames, text_of(value));
  if (found == std::end(kNames) && PyUnicode_Check(value.ptr())) {
    found = std::ranges::find(kNames, text_of(value.attr("strip")().attr("lower")()));
  }
  if (found == std::end(kNames)) {
    argument.reject(value, "one of sum, prod, min, max, avg, band, bor, bxor");
  }
  return static_cast<ReduceOp>(found - kNames + 1);
}

Time deadline_of(const GroupHandle& self, const char* operation, nb::handle timeout) {
  wait_limit(operation, timeout);
  const Seconds limit(timeout.is_none() ? self.default_timeout : PyFloat_AsDouble(timeout.ptr()));
  return limit > 24h * 365 ? Time::max()
                           : Clock::now() + std::chrono::duration_cast<Duration>(limit);
}

nb::object start(GroupHandle& self, Sequencer::Run run, KeepAlive&& keep_alive, CallOptions options,
                 OperationKind kind, uint64_t collectives, uint64_t bytes, Payload payload) {
  run.has_caller = !options.async;
  if (options.async) run.deadline = deadline_of(self, options.operation, options.timeout);
  wait_limit(options.operation, options.timeout);
  if (nb::object failed = self.fail_if_closed(options.operation, kAnySource, self.entered + 1)) {
    return failed;
  }
  run.request = make_request(Op::kCollective, kAnySource);
  run.request->context = self.sequencer->context();
  run.request->key = self.entered + 1;
  run.request->whole.local.size = bytes;
  if (!keep_alive.on_device.empty()) run.request->whole.local.location = Location::kDevice;
  self.entered += collectives;
  self.runtime->recorder().add_collective_bytes(payload.out, payload.in);
  if (self.sequencer->context() == 0) self.runtime->recorder().show_collectives(self.entered);
  auto pending = Pending::start(self.runtime, self.sequencer, std::move(run), std::move(keep_alive),
                                options, kind);
  if (pending && !options.async) {
    pending->on_interruption(
        [&self, alive = nb::find(self)](const Failure& why) { self.break_messages(why); });
  }
  return to_python(std::move(pending));
}

// nanobind is quickest with up to eight arguments, so the input, the op, the root and the splits
// share two parameters, in that order. `compile` takes the operation, the counts of the output and
// the input, the size of an element, the root, the algorithm and the splits.
template <Operation operation>
nb::object collective(GroupHandle& self, nb::handle output, nb::handle second, nb::handle third,
                      nb::handle algorithm, nb::handle compile, nb::handle timeout,
                      nb::handle async) {
  constexpr Prototype prototype = kPrototypes[static_cast<size_t>(operation)];
  constexpr bool is_all_to_all = operation == Operation::kAllToAll;
  const nb::handle input = second, op_name = prototype.input ? third : second;
  const nb::handle root_rank = prototype.input || prototype.reduces ? third : second;
  const nb::handle splits = is_all_to_all ? third : Py_None;
  const int rank = self.get().rank(), size = self.size();
  const int root = prototype.root ? Argument{prototype.name, prototype.root}.integer(
                                        root_rank, size - 1, "a rank")
                                  : 0;
  const bool is_root = !prototype.root || rank == root;
  const bool has_output = prototype.output && (is_root || prototype.whole != Prototype::kOutput);
  const bool has_input = prototype.input && (is_root || prototype.whole != Prototype::kInput);
  const bool only_reads = (operation == Operation::kBroadcast && is_root) ||
                          (operation == Operation::kReduce && !is_root);
  KeepAlive keep_alive;
  OperandArgument out(keep_alive.operands, {prototype.name, prototype.output}),
      in(keep_alive.operands, {prototype.name, prototype.input});
  if (has_output) {
    out.open(output, only_reads ? Access::kRead : Access::kWrite,
             is_all_to_all || prototype.whole == Prototype::kOutput ? size : 0);
  }
  if (has_input)
    in.open(input, Access::kRead, is_all_to_all || prototype.whole == Prototype::kInput ? size : 0);
  const OperandArgument& part = prototype.whole == Prototype::kOutput ? in : out;
  if (prototype.whole != Prototype::kNeither && is_root) {
    (prototype.whole == Prototype::kOutput ? out : in).check_whole_of(part, rank, size);
  }
  nb::object all_splits = nb::borrow(splits);
  if (is_all_to_all) all_splits = out.check_all_to_all(in, splits);

  Task task{.input = in.operand(), .output = out.operand(), .dtype = part.dtype()};
  for (const PythonBuffer& operand : keep_alive.operands) keep_alive.note(operand.get());
  task.has_device = !keep_alive.on_device.empty();
  task.reads_output = !prototype.input && (operation != Operation::kBroadcast || is_root);
  task.writes_output = !only_reads;
  const ReduceOp op =
      prototype.reduces ? reduce_op(op_name, {prototype.name, "op"}) : ReduceOp::kNone;
  if (prototype.reduces && !(task.kernel = find_kernel(op, task.dtype))) {
    Argument{prototype.name, "op"}.reject(
        op_name, "one that suits " + dtype_name(task.dtype) +
                     ": bool and integers take all, floats of up to 64 bits all but the bitwise "
                     "ones, and complex numbers sum and avg");
  }
  if (op == ReduceOp::kAvg) task.divisor = size;

  const size_t width = element_bytes(task.dtype);
  const uint64_t count = part.size() / width;
  const GroupHandle::Shape shape{operation, count, width, root, std::string(text_of(algorithm))};
  const bool is_cacheable = all_splits.is_none() &&
                            (algorithm.is_none() || !shape.algorithm.empty()) &&
                            (!is_all_to_all || in.size() == part.size());
  if (const auto known = self.programs.find(shape); is_cacheable && known != self.programs.end()) {
    task.program = known->second;
  } else {
    const nb::object made =
        compile(prototype.name, count, in.size() / width, width, root, algorithm, all_splits);
    task.program = nb::cast<ProgramHandle&>(made).program;
    if (self.programs.size() == kMaxPrograms) self.programs.clear();
    if (is_cacheable) self.programs.emplace(shape, task.program);
  }
  // In an all-to-all each pair has sizes of its own, which its messages are checked against.
  task.signature = Signature::of(operation, op, task.program->algorithm, root, task.dtype,
                                 is_all_to_all ? 0 : count);

  const Payload payload{in.size() + (task.reads_output ? out.size() : 0),
                        task.writes_output ? out.size() : 0};
  if (PlanHandle* plan = self.capturing) {
    plan->payload.out += payload.out;
    plan->payload.in += payload.in;
    plan->recording->tasks.push_back(std::move(task));
    plan->keep_alives.push_back(std::move(keep_alive));
    ++plan->collectives;
    return nb::bool_(true);
  }
  const OperationKind kind =
      operation == Operation::kBarrier
          ? OperationKind::kBarrier
          : OperationKind(uint8_t(OperationKind::kAllReduce) + uint8_t(operation) - 1);
  const uint64_t bytes = std::max(out.size(), in.size());
  return start(self, {.task = std::move(task)}, std::move(keep_alive),
               {prototype.name, timeout, is_true(async)}, kind, 1, bytes, payload);
}

nb::object replay(GroupHandle& self, nb::handle recorded, nb::handle timeout, nb::handle async) {
  const PlanHandle& plan = nb::cast<PlanHandle&>(recorded);
  KeepAlive keep_alive{.memory = nb::borrow(recorded)};
  for (const KeepAlive& call : plan.keep_alives) {
    for (const Buffer& buffer : call.on_device) keep_alive.note(buffer);
  }
  return start(self, {.recording = plan.recording}, std::move(keep_alive),
               {"run", timeout, is_true(async)}, OperationKind::kPlan, plan.collectives, 0,
               plan.payload);
}

template <size_t... index>
void bind_each(nb::class_<GroupHandle>& group, std::index_sequence<index...>) {
  (group.def(kPrototypes[index].name, &collective<Operation(index)>, "output"_a.none(),
             "second"_a.none(), "third"_a.none(), "algorithm"_a.none(), "compile"_a,
             "timeout"_a.none(), "async_op"_a.none()),
   ...);
}

}  // namespace

void bind_collectives(nb::class_<GroupHandle>& group) {
  bind_each(group, std::make_index_sequence<std::size(kPrototypes)>());
  group.def("replay", &replay, "recording"_a, "timeout"_a.none(), "async_op"_a.none());
}

}  // namespace ranklink
