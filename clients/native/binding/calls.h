// Releasing the GIL, and passing failures to and from Python.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <optional>

#include "base/failure.h"

namespace ranklink {

namespace nb = nanobind;

// Releases the GIL for a scope.
class GilRelease {
 public:
  GilRelease() : state_(PyEval_SaveThread()) {}
  GilRelease(const GilRelease&) = delete;

  // At exit, Python ends a daemon thread that asks for the GIL by unwinding it, which would abort
  // the process here and release buffers without the GIL further up. So the thread waits instead.
  ~GilRelease() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* const state_;
};

using NoGil = nb::call_guard<GilRelease>;

auto without_gil(auto call) {
  const GilRelease released;
  return call();
}

// Binds a method of the object that a handle holds, and runs it without the GIL.
template <class Handle, class Target, class Result, class... Arguments>
auto forwarded(Result (Target::*method)(Arguments...)) {
  return [method](Handle& self, Arguments... arguments) {
    return without_gil([&] { return (self.get().*method)(arguments...); });
  };
}

inline Failure from_fault(const nb::bytes& fault) {
  return {Code::kStated, {fault.c_str(), fault.size()}};
}

inline nb::object to_python(const std::optional<Failure>& why) {
  if (!why) return nb::none();
  return nb::make_tuple(why->code, nb::bytes(why->text.data(), why->text.size()));
}

// As forwarded(), for a method whose failure Python gives as a serialized Fault.
template <class Handle, class Target>
auto with_fault(void (Target::*method)(const Failure&)) {
  return [call = forwarded<Handle>(method)](Handle& self, const nb::bytes& fault) {
    call(self, from_fault(fault));
  };
}

}  // namespace ranklink
