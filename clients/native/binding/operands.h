// A collective's input or output, as Python has given it.
#pragma once

#include "base/dtype.h"
#include "base/pool.h"
#include "binding/arguments.h"
#include "collective/program.h"

namespace ranklink {

class OperandArgument {
 public:
  // It is empty until open(), which appends its buffers to `held`.
  OperandArgument(pool::Vector<PythonBuffer>& held, Argument argument)
      : held_(held), argument_(argument) {}

  // Unless `blocks` is 0, the object may also be a list of that many buffers.
  void open(nb::handle object, Access access, size_t blocks);

  uint64_t size() const { return size_; }
  uint16_t dtype() const { return dtype_; }
  Operand operand() const;

  void check_whole_of(const OperandArgument& part, int rank, int ranks) const;
  // Returns the splits. Those of a list are its buffers' lengths.
  nb::object check_all_to_all(const OperandArgument& input, nb::handle splits) const;

 private:
  std::span<const PythonBuffer> buffers() const { return std::span(held_).subspan(first_, count_); }
  bool overlaps(const OperandArgument& other) const;
  nb::object splits(nb::handle given) const;
  std::string shown(uint64_t size) const;

  pool::Vector<PythonBuffer>& held_;
  const Argument argument_;
  size_t first_ = 0;
  size_t count_ = 0;
  bool is_list_ = false;
  uint64_t size_ = 0;
  uint16_t dtype_ = make_dtype(TypeCode::kUint, 1);
};

}  // namespace ranklink
