// Python runs signal handlers just as a native call returns, and drops the call's result if one
// raises. So each thread remembers its latest receive or wait, which can then be undone.
#pragma once

#include "binding/calls.h"
#include "binding/pending.h"

namespace ranklink::last_receive {

// The handle, and the buffer or slot. A call that was made earlier is only compared.
using Call = std::pair<const void*, const PyObject*>;

inline thread_local Call call;

// The variable is made after the thread's memory pool, and so is destroyed before it.
inline RequestPtr& request() {
  thread_local RequestPtr request;
  return request;
}

inline void forget() { call = {}; }

inline void remember(Call made, RequestPtr&& posted) {
  call = made;
  request() = std::move(posted);
}

// `result` is what the call returned, or None if that was dropped.
inline void undo(Call made, nb::handle result, Runtime& runtime, Channel* channel) {
  if (nb::isinstance<Pending>(result)) return nb::cast<Pending&>(result).undo();
  if (std::exchange(call, {}) != made || runtime.is_inherited()) return;
  const RequestPtr taken = std::move(request());
  Worker& worker = runtime.worker();
  // The call has let go of its tensor, from which the message must now be read back.
  KeepAlive reopened{
      taken->buffer().is_on_device()
          ? PythonBuffer(const_cast<PyObject*>(made.second), Access::kRead, {"recv", "buffer"})
          : PythonBuffer()};
  reopened.note(reopened.buffer.get());
  if (!reopened.on_device.empty()) taken->whole.local = reopened.buffer.get();
  const GilRelease released;
  worker.undo(channel, taken, interruption(worker, taken->op == Op::kRecv ? "recv" : "wait"));
  Devices::await_copies(reopened.on_device);
}

}  // namespace ranklink::last_receive
