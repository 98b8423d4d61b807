// The calls that start collectives. Each checks its arguments, and asks Python for a program only
// the first time that it sees a shape.

#include "base/dtype.h"
#include "binding/group.h"
#include "binding/operands.h"

namespace ranklink {
namespace {

using nb::literals::operator""_a;

constexpr size_t kMostPrograms = 1024;

// How an operation names its arguments, and which of its buffers has a part for every rank.
struct Form {
  const char* name;
  const char* output;
  const char* input = nullptr;
  const char* root = nullptr;
  enum Whole { kNeither, kOutput, kInput } whole = kNeither;
  bool reduces = false;
};

constexpr Form kForms[] = {
    {"barrier", nullptr},
    {"all_reduce", "buffer", nullptr, nullptr, Form::kNeither, true},
    {"reduce", "buffer", nullptr, "dst", Form::kNeither, true},
    {"broadcast", "buffer", nullptr, "src"},
    {"all_gather", "out", "part", nullptr, Form::kOutput},
    {"reduce_scatter", "part", "whole", nullptr, Form::kInput, true},
    {"gather", "out", "part", "dst", Form::kOutput},
    {"scatter", "part", "whole", "src", Form::kInput},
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
    argument.refuse(value, "one of sum, prod, min, max, avg, band, bor, bxor");
  }
  return static_cast<ReduceOp>(found - kNames + 1);
}

Time deadline_of(const GroupHandle& self, const char* operation, nb::handle timeout) {
  patience(operation, timeout);
  const std::chrono::duration<double> limit(timeout.is_none() ? self.default_timeout
                                                              : PyFloat_AsDouble(timeout.ptr()));
  return limit > 24h * 365 ? Time::max()
                           : Clock::now() + std::chrono::duration_cast<Duration>(limit);
}

nb::object start(GroupHandle& self, Sequencer::Run run, Pin pin, Manner manner, OperationKind deed,
                 uint64_t collectives, uint64_t bytes) {
  run.has_caller = !manner.async;
  if (manner.async) run.deadline = deadline_of(self, manner.operation, manner.timeout);
  patience(manner.operation, manner.timeout);
  if (nb::object refusal = self.refuse_if_closed(manner.operation, kAnySource, self.entered + 1)) {
    return refusal;
  }
  run.request = make_request(Op::kCollective, kAnySource);
  run.request->key = self.entered + 1;
  run.request->whole.length = bytes;
  self.entered += collectives;
  if (self.sequencer->context() == 0) self.runtime->recorder().show_collectives(self.entered);
  return to_python(
      Pending::start(self.runtime, self.sequencer, std::move(run), std::move(pin), manner, deed));
}

// nanobind is quickest with up to eight arguments, so the input, the op, the root and the splits
// share two places, in that order. `planner` takes the operation, the counts of the output and the
// input, the size of an element, the root, the algorithm and the splits.
template <Operation operation>
nb::object collective(GroupHandle& self, nb::handle output, nb::handle second, nb::handle third,
                      nb::handle algorithm, nb::handle planner, nb::handle timeout,
                      nb::handle async) {
  constexpr Form form = kForms[static_cast<size_t>(operation)];
  constexpr bool is_exchange = operation == Operation::kAllToAll;
  const nb::handle input = second, op_name = form.input ? third : second;
  const nb::handle root_rank = form.input || form.reduces ? third : second;
  const nb::handle splits = is_exchange ? third : Py_None;
  const int rank = self.get().rank(), size = self.size();
  const int root =
      form.root ? Argument{form.name, form.root}.integer(root_rank, size - 1, "a rank") : 0;
  const bool is_root = !form.root || rank == root;
  const bool has_output = form.output && (is_root || form.whole != Form::kOutput);
  const bool has_input = form.input && (is_root || form.whole != Form::kInput);
  const bool only_reads = (operation == Operation::kBroadcast && is_root) ||
                          (operation == Operation::kReduce && !is_root);
  Pin pin;
  Given out(pin.operands, {form.name, form.output}), in(pin.operands, {form.name, form.input});
  if (has_output) {
    out.open(output, only_reads ? Access::kRead : Access::kWrite,
             is_exchange || form.whole == Form::kOutput ? size : 0);
  }
  if (has_input)
    in.open(input, Access::kRead, is_exchange || form.whole == Form::kInput ? size : 0);
  const Given& part = form.whole == Form::kOutput ? in : out;
  if (form.whole != Form::kNeither && is_root) {
    (form.whole == Form::kOutput ? out : in).check_whole_of(part, rank, size);
  }
  nb::object cuts = nb::borrow(splits);
  if (is_exchange) cuts = out.check_exchange_with(in, splits);

  Task task{.input = in.operand(), .output = out.operand(), .dtype = part.dtype()};
  const ReduceOp op = form.reduces ? reduce_op(op_name, {form.name, "op"}) : ReduceOp::kNone;
  if (form.reduces && !(task.kernel = find_kernel(op, task.dtype))) {
    Argument{form.name, "op"}.refuse(
        op_name, "one that suits " + dtype_name(task.dtype) +
                     ": bool and integers take all, floats of up to 64 bits all but the bitwise "
                     "ones, and complex numbers sum and avg");
  }
  if (op == ReduceOp::kAvg) task.divisor = size;

  const size_t width = element_bytes(task.dtype);
  const uint64_t count = part.size() / width;
  const GroupHandle::Shape shape{operation, count, width, root, std::string(text_of(algorithm))};
  const bool is_plain = cuts.is_none() && (algorithm.is_none() || !shape.algorithm.empty()) &&
                        (!is_exchange || in.size() == part.size());
  if (const auto known = self.programs.find(shape); is_plain && known != self.programs.end()) {
    task.program = known->second;
  } else {
    const nb::object made =
        planner(form.name, count, in.size() / width, width, root, algorithm, cuts);
    task.program = nb::cast<ProgramHandle&>(made).program;
    if (self.programs.size() == kMostPrograms) self.programs.clear();
    if (is_plain) self.programs.emplace(shape, task.program);
  }
  // In an all-to-all each pair has sizes of its own, which its messages are checked against.
  task.signature = Signature::of(operation, op, task.program->algorithm, root, task.dtype,
                                 is_exchange ? 0 : count);

  if (PlanHandle* plan = self.capturing) {
    plan->recording->tasks.push_back(std::move(task));
    plan->pins.push_back(std::move(pin));
    ++plan->collectives;
    return nb::bool_(true);
  }
  const OperationKind deed =
      operation == Operation::kBarrier
          ? OperationKind::kBarrier
          : OperationKind(uint8_t(OperationKind::kAllReduce) + uint8_t(operation) - 1);
  const uint64_t bytes = std::max(out.size(), in.size());
  return start(self, {.task = std::move(task)}, std::move(pin),
               {form.name, timeout, is_true(async)}, deed, 1, bytes);
}

nb::object replay(GroupHandle& self, nb::handle recorded, nb::handle timeout, nb::handle async) {
  const PlanHandle& plan = nb::cast<PlanHandle&>(recorded);
  return start(self, {.recording = plan.recording}, {.memory = nb::borrow(recorded)},
               {"run", timeout, is_true(async)}, OperationKind::kPlan, plan.collectives, 0);
}

template <size_t... index>
void bind_each(nb::class_<GroupHandle>& group, std::index_sequence<index...>) {
  (group.def(kForms[index].name, &collective<Operation(index)>, "output"_a.none(),
             "second"_a.none(), "third"_a.none(), "algorithm"_a.none(), "planner"_a,
             "timeout"_a.none(), "async_op"_a.none()),
   ...);
}

}  // namespace

void bind_collectives(nb::class_<GroupHandle>& group) {
  bind_each(group, std::make_index_sequence<std::size(kForms)>());
  group.def("replay", &replay, "recording"_a, "timeout"_a.none(), "async_op"_a.none());
}

}  // namespace ranklink
