// Failures on their way to and from Python.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "base/failure.h"
#include "binding/gil.h"

namespace ranklink {

namespace nb = nanobind;

using NoGil = nb::call_guard<GilRelease>;

inline Failure from_fault(const nb::bytes& fault) {
  return {Code::kStated, {fault.c_str(), fault.size()}};
}

inline nb::object to_python(const std::optional<Failure>& why) {
  if (!why) return nb::none();
  return nb::make_tuple(why->code, nb::bytes(why->text.data(), why->text.size()));
}

// Binds a method that takes a serialized Fault, and runs it without the GIL.
template <class Handle, class Target>
auto with_fault(void (Target::*method)(const Failure&)) {
  return [method](Handle& self, const nb::bytes& fault) {
    const Failure why = from_fault(fault);
    Target& target = self.get();
    const GilRelease released;
    (target.*method)(why);
  };
}

}  // namespace ranklink
