// A collective's input or output, as Python has given it.
#pragma once

#include "base/dtype.h"
#include "base/pool.h"
#include "binding/arguments.h"
#include "collective/program.h"

namespace ranklink {

class Given {
 public:
  // Its buffers go into `pinned`. Until it is opened, it is no bytes.
  Given(pool::Vector<Buffer>& pinned, Argument argument) : pinned_(pinned), argument_(argument) {}

  // Unless `blocks` is 0, the object may also be a list of that many buffers.
  void open(nb::handle object, Access access, size_t blocks);

  uint64_t size() const { return size_; }
  uint16_t dtype() const { return dtype_; }
  Operand operand() const;

  void check_whole_of(const Given& part, int rank, int ranks) const;
  // Returns the splits, which lists give by their buffers' lengths.
  nb::object check_exchange_with(const Given& input, nb::handle splits) const;

 private:
  std::span<const Buffer> buffers() const { return std::span(pinned_).subspan(first_, count_); }
  bool overlaps(const Given& other) const;
  nb::object splits(nb::handle stated) const;
  std::string shown(uint64_t size) const;

  pool::Vector<Buffer>& pinned_;
  const Argument argument_;
  size_t first_ = 0;
  size_t count_ = 0;
  bool is_list_ = false;
  uint64_t size_ = 0;
  uint16_t dtype_ = make_dtype(TypeCode::kUint, 1);
};

}  // namespace ranklink
