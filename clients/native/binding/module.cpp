// ranklink._native. Its stub, _native.pyi, documents each call.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/dtype.h"
#include "binding/calls.h"
#include "binding/handles.h"
#include "binding/memory.h"
#include "binding/transports/registry.h"

namespace ranklink {
namespace {

using nb::literals::operator""_a;

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Failure& failure) {
    const char* name = failure.code == Code::kInvalid ? "InvalidArgument"
                       : failure.code == Code::kStale ? "StaleHandle"
                                                      : "Unavailable";
    const nb::object type = nb::module_::import_("ranklink.errors").attr(name);
    const nb::object text =
        nb::steal(PyUnicode_DecodeUTF8(failure.text.data(), failure.text.size(), "replace"));
    PyErr_SetObject(type.ptr(), text.ptr());
  }
}

int export_memory(PyObject* self, Py_buffer* view, int flags) {
  const Buffer buffer = nb::inst_ptr<Memory>(self)->region().buffer;
  if (buffer.is_on_device()) {
    PyErr_SetString(PyExc_BufferError, "the memory is on a device");
    return -1;
  }
  return PyBuffer_FillInfo(view, self, buffer.host(), buffer.size, /*readonly=*/0, flags);
}

void bind_memory(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_memory)}, {}};
  nb::class_<Memory>(module, "Memory", nb::type_slots(slots))
      .def_static(
          "pin", [](nb::handle object) { return new Memory(object); }, "buffer"_a.none())
      .def_static(
          "allocate", [](size_t size) { return new Memory(size); }, NoGil())
      .def_prop_ro("nbytes", [](const Memory& self) { return self.region().buffer.size; })
      .def_prop_ro("device", &Memory::device)
      .def("unshare", &Memory::unshare);
}

void bind_recorder(nb::module_& module) {
  nb::enum_<OperationKind>(module, "OperationKind")
      .value("CREATE_CHANNEL", OperationKind::kCreateChannel)
      .value("UPDATE_MEM", OperationKind::kUpdateMem)
      .value("DESTROY", OperationKind::kDestroy);
  nb::class_<Recorder>(module, "Recorder")
      .def_prop_ro("operations", &Recorder::operations)
      .def("begin", [](Recorder& self, OperationKind kind, int peer,
                       uint64_t tag) { return self.begin(kind, peer, tag, 0); })
      .def("end", &Recorder::end)
      .def("show_waits",
           [](Recorder& self, nb::bytes bytes) { self.show_waits({bytes.c_str(), bytes.size()}); })
      .def("fileno", &Recorder::fd)
      .def("unshare", &Recorder::unshare);
}

void bind_pending(nb::module_& module) {
  nb::class_<Pending>(module, "Pending")
      .def_prop_ro("id", &Pending::id)
      .def_prop_ro("operation", &Pending::operation)
      .def_prop_ro("peer", [](const Pending& self) { return self.request().peer; })
      .def_prop_ro("tag", [](const Pending& self) { return self.request().key; })
      .def_prop_ro("slot", [](const Pending& self) { return self.request().slot; })
      .def_prop_ro("started", [](const Pending& self) { return seconds_of(self.started()); })
      .def("done", &Pending::done)
      .def("wait", &Pending::wait, "timeout"_a.none())
      .def("watch", &Pending::watch)
      .def("abandon",
           [](Pending& self, nb::bytes fault) { return self.abandon(from_fault(fault)); })
      .def("undo", &Pending::undo)
      .def("awaits_stream", [](Pending& self) { return self.request().awaits_stream(); })
      .def("failure", [](Pending& self) { return to_python(self.failure()); });
}

void bind_transports(nb::module_& module) {
  nb::class_<Descriptor>(module, "Descriptor")
      .def(nb::init<int>())
      .def("fileno", &Descriptor::fd)
      .def("send_ready", &Descriptor::send_ready)
      .def("receive_ready", &Descriptor::receive_ready);
  nb::class_<TransportFactory>(module, "Transport");
  TransportBinding::bind_all(module);
}

std::unique_ptr<Transport> make_transport(ChannelHandle& self, TransportFactory& factory) {
  Worker& worker = self.runtime->worker();
  Channel& channel = self.get();
  const auto report = [&worker, id = channel.id()](std::string reason, uint32_t lost_paths) {
    worker.mailbox().post({id, std::move(reason), lost_paths});
  };
  return factory.make({worker.rank(), channel.peer(), worker.polling_flag(), report});
}

void connect_channel(ChannelHandle& self, TransportFactory& factory) {
  self.get().connect(make_transport(self, factory));
}

void reconnect_channel(ChannelHandle& self, TransportFactory& factory) {
  self.get().reconnect(make_transport(self, factory));
}

void grant_region(ChannelHandle& self, uint64_t token, const Memory& memory) {
  self.get().grant(token, memory.region());
}

nb::bytes expose_region(ChannelHandle& self, uint64_t token) {
  const std::string keys = without_gil([&] { return self.get().expose(token); });
  return nb::bytes(keys.data(), keys.size());
}

void learn_keys(ChannelHandle& self, uint64_t token, nb::bytes keys) {
  const std::string_view view(keys.c_str(), keys.size());
  without_gil([&] { self.get().learn(token, view); });
}

void bind_channel(nb::module_& module) {
  nb::class_<ChannelHandle> channel(module, "Channel");
  bind_channel_transfers(channel);
  channel.def_prop_ro("id", [](ChannelHandle& self) { return self.channel->id(); })
      .def("connect", &connect_channel, NoGil())
      .def("reconnect", &reconnect_channel, NoGil())
      .def("is_disconnected", forwarded<ChannelHandle>(&Channel::is_disconnected))
      .def("stop_healing", forwarded<ChannelHandle>(&Channel::stop_healing))
      .def("grant", &grant_region, NoGil())
      .def("revoke", forwarded<ChannelHandle>(&Channel::revoke))
      .def("expose", &expose_region)
      .def("learn", &learn_keys)
      .def("failure", [](ChannelHandle& self) { return to_python(self.get().failure()); })
      .def("close", with_fault<ChannelHandle>(&Channel::close))
      .def("close_after_reading", with_fault<ChannelHandle>(&Channel::close_after_reading))
      .def("is_sending", forwarded<ChannelHandle>(&Channel::is_sending))
      .def("fence", forwarded<ChannelHandle>(&Channel::fence))
      .def("is_released", forwarded<ChannelHandle>(&Channel::is_released))
      .def("release", forwarded<ChannelHandle>(&Channel::release), "impatient"_a);
}

auto silent_channels(WorkerHandle& self, double at_least) {
  std::vector<std::tuple<uint64_t, double, unsigned>> silent;
  for (const auto& channel : self.get().connected_channels()) {
    const auto [length, unanswered] = channel->silence();
    if (unanswered > 0 && length >= Seconds(at_least))
      silent.emplace_back(channel->id(), Seconds(length).count(), unanswered);
  }
  return silent;
}

void bind_worker(nb::module_& module) {
  nb::class_<WorkerHandle>(module, "Worker")
      .def("__init__", [](WorkerHandle* self,
                          int rank) { new (self) WorkerHandle{std::make_shared<Runtime>(rank)}; })
      .def_prop_ro("recorder", [](WorkerHandle& self) { return &self.runtime->recorder(); })
      .def("check", [](WorkerHandle& self) { self.get(); })
      .def("default_channel",
           [](WorkerHandle& self, int peer) {
             return ChannelHandle{self.runtime, self.get().default_channel(peer)};
           })
      .def(
          "make_channel",
          [](WorkerHandle& self, int peer, bool threaded) {
            const Engine engine = threaded ? Engine::kProgressThread : Engine::kCaller;
            return ChannelHandle{self.runtime, std::make_shared<Channel>(self.get(), peer, engine)};
          },
          "peer"_a, "threaded"_a)
      .def("close_default_channels", with_fault<WorkerHandle>(&Worker::close_default_channels))
      .def("are_default_channels_closed",
           forwarded<WorkerHandle>(&Worker::are_default_channels_closed))
      .def("failed_default_channels", forwarded<WorkerHandle>(&Worker::failed_default_channels))
      .def("reopen_default_channels", forwarded<WorkerHandle>(&Worker::reopen_default_channels))
      .def("reset_default_channel",
           [](WorkerHandle& self, int peer, nb::bytes fault) {
             const Failure why = from_fault(fault);
             without_gil([&] { self.get().reset_default_channel(peer, why); });
           })
      .def("silent_channels", &silent_channels, NoGil())
      .def("fileno", [](WorkerHandle& self) { return self.get().mailbox().fd(); })
      .def("collect",
           [](WorkerHandle& self) {
             nb::list notices;
             for (const auto& notice : self.get().mailbox().collect()) {
               self.runtime->finished(notice.id);
               notices.append(nb::make_tuple(notice.id, notice.text, notice.lost_paths));
             }
             return notices;
           })
      .def("stop", forwarded<WorkerHandle>(&Worker::stop));
}

}  // namespace

NB_MODULE(_native, module) {
  // A frozen peer can force a rank to keep a region alive until the process exits.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  nb::enum_<Code>(module, "Code")
      .value("STATED", Code::kStated)
      .value("INVALID", Code::kInvalid)
      .value("MISMATCH", Code::kMismatch)
      .value("STALE", Code::kStale)
      .value("UNAVAILABLE", Code::kUnavailable)
      .value("HANGUP", Code::kHangup)
      .value("PROTOCOL", Code::kProtocol)
      .value("CUT", Code::kCut);
  module.def(
      "describe",
      [](nb::handle object) {
        const PythonBuffer buffer(object, Access::kRead, {"describe", "buffer"});
        return nb::make_tuple(buffer.size() / element_bytes(buffer.dtype()),
                              dtype_name(buffer.dtype()));
      },
      "buffer"_a.none());
  module.def("dtype_of", [](nb::handle object) {
    return PythonBuffer(object, Access::kRead, {"dtype_of", "buffer"}).dtype();
  });
  module.def("dtype_name", &dtype_name);
  bind_recorder(module);
  bind_memory(module);
  bind_pending(module);
  bind_transports(module);
  bind_channel(module);
  bind_worker(module);
  bind_group(module);
  Devices::bind(module);
}

}  // namespace ranklink
