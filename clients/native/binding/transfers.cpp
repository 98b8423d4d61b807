// The calls that move data. Each checks its arguments, and returns a Pending unless it is done.
#include "base/dtype.h"
#include "binding/handles.h"
#include "binding/last_receive.h"
#include "binding/memory.h"

namespace ranklink {
namespace {

using nb::literals::operator""_a;

constexpr uint64_t kMaxTag = INT64_MAX;
constexpr uint64_t kMaxBatch = 1 << 24;

RequestPtr make_message(Op op, int peer, uint64_t context, uint64_t tag, KeepAlive& keep_alive) {
  const PythonBuffer& buffer = keep_alive.buffer;
  keep_alive.note(buffer.get());
  auto request = make_request(op, peer);
  request->context = context;
  request->key = tag;
  request->dtype = buffer.dtype();
  request->whole = {buffer.get()};
  return request;
}

Access access_for(Op op) {
  return op == Op::kSend || op == Op::kPut ? Access::kRead : Access::kWrite;
}

int slot_of(nb::handle value, Argument argument) {
  return static_cast<int>(argument.integer(value, kNotifySlots - 1, "a slot"));
}

// Checks a message's source or destination, and returns its rank in the job.
int peer_of(const GroupHandle& group, nb::handle value, Argument argument) {
  const int rank = static_cast<int>(argument.integer(value, group.size() - 1, "a rank"));
  if (rank == group.get().rank()) argument.reject(value, "a rank other than the caller's own");
  return group.sequencer->ranks()[rank];
}

void record_message(PlanHandle& plan, const Request& message, KeepAlive&& keep_alive, bool async) {
  const Step step{.kind = message.op == Op::kSend ? Step::Kind::kSend : Step::Kind::kReceive,
                  .peer = message.peer,
                  .bytes = message.size()};
  plan.recording->tasks.push_back(
      {.kind = async ? Task::Kind::kBackgroundMessage : Task::Kind::kMessage,
       .program = std::make_shared<Program>(Program{{{{step}, 1, 0}}}),
       .signature = {message.key},
       .input = {message.buffer()},
       .dtype = message.dtype});
  plan.keep_alives.push_back(std::move(keep_alive));
}

// A receive that is done returns its source.
template <Op op>
nb::object group_message(GroupHandle& self, nb::handle object, nb::handle rank, nb::handle tag,
                         nb::handle timeout, nb::handle async) {
  constexpr const char* name = op == Op::kSend ? "send" : "recv";
  if (op == Op::kRecv) last_receive::forget();
  KeepAlive keep_alive{PythonBuffer(object, access_for(op), {name, "buffer"})};
  const int peer = op == Op::kRecv && rank.is_none() && !self.capturing
                       ? kAnySource
                       : peer_of(self, rank, {name, op == Op::kSend ? "dst" : "src"});
  auto request = make_message(op, peer, self.sequencer->context(),
                              Argument{name, "tag"}.integer(tag, kMaxTag), keep_alive);
  if (nb::object failed = self.fail_if_closed(name, peer, request->key)) return failed;
  if (self.capturing) {
    record_message(*self.capturing, *request, std::move(keep_alive), is_true(async));
    return nb::bool_(true);
  }
  const auto channel = peer == kAnySource ? nullptr : self.runtime->worker().default_channel(peer);
  auto pending = Pending::start(self.runtime, channel.get(), request, std::move(keep_alive),
                                {name, timeout, is_true(async)});
  if (op == Op::kSend) return to_python(std::move(pending));
  nb::object result = pending   ? to_python(std::move(pending))
                      : channel ? nb::int_(rank)
                                : nb::int_(self.rank_in_group.at(request->peer));
  last_receive::remember({&self, object.ptr()}, std::move(request));
  return result;
}

nb::object start(ChannelHandle& self, const RequestPtr& request, KeepAlive&& keep_alive,
                 CallOptions options) {
  return to_python(
      Pending::start(self.runtime, self.channel.get(), request, std::move(keep_alive), options));
}

template <Op op>
nb::object channel_message(ChannelHandle& self, nb::handle object, nb::handle timeout,
                           nb::handle async) {
  constexpr const char* name = op == Op::kSend ? "send" : "recv";
  if (op == Op::kRecv) last_receive::forget();
  KeepAlive keep_alive{PythonBuffer(object, access_for(op), {name, "buffer"})};
  auto request = make_message(op, self.channel->peer(), 0, 0, keep_alive);
  nb::object result = start(self, request, std::move(keep_alive), {name, timeout, is_true(async)});
  if (op == Op::kRecv) last_receive::remember({&self, object.ptr()}, std::move(request));
  return result;
}

template <Op op>
nb::object one_sided(ChannelHandle& self, nb::handle object, uint64_t token, uint64_t size,
                     nb::handle offset, nb::handle notify, nb::handle timeout, nb::handle async) {
  constexpr const char* name = op == Op::kPut ? "put" : "get";
  KeepAlive keep_alive{PythonBuffer(object, access_for(op), {name, "buffer"})};
  const auto request = make_message(op, self.channel->peer(), 0, token, keep_alive);
  Extent& whole = request->whole;
  whole.offset = Argument{name, "offset"}.integer(offset, size, "a byte offset");
  if (!fits(whole.offset, whole.local.size, size)) {
    Argument{name, "buffer"}.reject(std::to_string(whole.local.size) + " bytes",
                                    "at most " + std::to_string(size - whole.offset) +
                                        ", for offset " + std::to_string(whole.offset) +
                                        " in a region of " + std::to_string(size));
  }
  if (!notify.is_none()) request->slot = slot_of(notify, {name, "notify"});
  return start(self, request, std::move(keep_alive), {name, timeout, is_true(async)});
}

// `table` is int64, in three rows: local offsets, remote offsets and lengths.
template <Op op>
nb::object batch(ChannelHandle& self, nb::handle memory, uint64_t token, uint64_t size,
                 nb::handle table, nb::handle notify, nb::handle timeout, nb::handle async) {
  constexpr const char* name = op == Op::kPut ? "put_batch" : "get_batch";
  const Buffer local = nb::cast<const Memory&>(memory).region().buffer;
  const PythonBuffer rows(table, Access::kRead, {name, "lengths"});
  const uint64_t count = rows.size() / (3 * sizeof(int64_t));
  if (count > kMaxBatch) {
    Argument{name, "lengths"}.reject(std::to_string(count) + " entries",
                                     "at most " + std::to_string(kMaxBatch));
  }
  const auto* numbers = reinterpret_cast<const int64_t*>(rows.get().host());
  const auto check = [&](const char* row, uint64_t index, int64_t offset, int64_t length,
                         uint64_t limit) {
    if (offset >= 0 && length >= 0 && fits(offset, length, limit)) return;
    const std::string entry = std::string(row) + "[" + std::to_string(index) + "]";
    Argument{name, entry.c_str()}.reject(
        std::to_string(offset) + ", with length " + std::to_string(length),
        "a range within the region's " + std::to_string(limit) + " bytes");
  };
  const auto request = make_request(op, self.channel->peer());
  request->key = token;
  request->dtype = make_dtype(TypeCode::kUint, 1);
  std::vector<Extent> extents;
  extents.reserve(count);
  uint64_t total = 0;
  for (uint64_t i = 0; i < count; ++i) {
    const int64_t here = numbers[i], there = numbers[count + i], length = numbers[2 * count + i];
    check("local_offsets", i, here, length, local.size);
    check("remote_offsets", i, there, length, size);
    extents.push_back({local.slice(here, length), static_cast<uint64_t>(there)});
    total += length;
  }
  request->batch = std::move(extents);
  request->whole.local = {.size = total, .location = local.location};
  if (!notify.is_none()) request->slot = slot_of(notify, {name, "notify"});
  KeepAlive keep_alive{.memory = nb::borrow(memory)};
  keep_alive.note(local);
  return start(self, request, std::move(keep_alive), {name, timeout, is_true(async)});
}

template <Op op>
nb::object signal(ChannelHandle& self, nb::handle slot, nb::handle timeout, nb::handle async) {
  constexpr const char* name = op == Op::kNotify ? "notify" : "wait";
  if (op == Op::kWait) last_receive::forget();
  auto request = make_request(op, self.channel->peer());
  request->slot = slot_of(slot, {name, "slot"});
  nb::object result = start(self, request, {}, {name, timeout, is_true(async)});
  if (op == Op::kWait) last_receive::remember({&self, slot.ptr()}, std::move(request));
  return result;
}

}  // namespace

void bind_group_messages(nb::class_<GroupHandle>& group) {
  const auto def = [&](const char* name, auto function) {
    group.def(name, function, "buffer"_a.none(), "peer"_a.none(), "tag"_a.none(),
              "timeout"_a.none(), "async_op"_a.none());
  };
  def("send", &group_message<Op::kSend>);
  def("recv", &group_message<Op::kRecv>);
  group.def(
      "undo",
      [](GroupHandle& self, nb::handle buffer, nb::handle result) {
        last_receive::undo({&self, buffer.ptr()}, result, *self.runtime, nullptr);
      },
      "buffer"_a.none(), "result"_a.none());
}

void bind_channel_transfers(nb::class_<ChannelHandle>& channel) {
  const auto def = [&](const char* name, auto function, auto... arguments) {
    channel.def(name, function, arguments..., "timeout"_a.none(), "async_op"_a.none());
  };
  const auto def_one_sided = [&](const char* name, auto function) {
    def(name, function, "local"_a.none(), "token"_a, "size"_a, "where"_a.none(), "notify"_a.none());
  };
  def("send", &channel_message<Op::kSend>, "buffer"_a.none());
  def("recv", &channel_message<Op::kRecv>, "buffer"_a.none());
  def_one_sided("put", &one_sided<Op::kPut>);
  def_one_sided("get", &one_sided<Op::kGet>);
  def_one_sided("put_batch", &batch<Op::kPut>);
  def_one_sided("get_batch", &batch<Op::kGet>);
  def("notify", &signal<Op::kNotify>, "slot"_a.none());
  def("wait", &signal<Op::kWait>, "slot"_a.none());
  channel.def(
      "undo",
      [](ChannelHandle& self, nb::handle subject, nb::handle result) {
        last_receive::undo({&self, subject.ptr()}, result, *self.runtime, self.channel.get());
      },
      "subject"_a.none(), "result"_a.none());
}

}  // namespace ranklink
