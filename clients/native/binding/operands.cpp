#include "binding/operands.h"

namespace ranklink {

void OperandArgument::open(nb::handle object, Access access, size_t blocks) {
  first_ = held_.size();
  is_list_ = blocks > 0 && (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr()));
  if (is_list_) {
    for (const nb::handle block : object) held_.emplace_back(block, access, argument_);
  } else {
    held_.emplace_back(object, access, argument_);
  }
  count_ = held_.size() - first_;
  if (is_list_ && count_ != blocks) {
    argument_.reject("a list of " + std::to_string(count_),
                     "one buffer, or one for each of " + std::to_string(blocks) + " ranks");
  }
  dtype_ = buffers().front().dtype();
  for (const PythonBuffer& buffer : buffers()) {
    if (buffer.dtype() != dtype_) {
      argument_.reject("a list of " + dtype_name(dtype_) + " and " + dtype_name(buffer.dtype()),
                       "one dtype");
    }
    size_ += buffer.size();
  }
}

Operand OperandArgument::operand() const {
  if (!is_list_) return {count_ > 0 ? buffers().front().get() : Buffer{}};
  auto blocks = std::make_shared<std::vector<Extent>>();
  uint64_t offset = 0;
  for (const PythonBuffer& buffer : buffers()) {
    blocks->push_back({buffer.get(), offset});
    offset += buffer.size();
  }
  return {.blocks = std::move(blocks)};
}

std::string OperandArgument::shown(uint64_t size) const {
  return std::to_string(size / element_bytes(dtype_)) + " x " + dtype_name(dtype_);
}

bool OperandArgument::overlaps(const OperandArgument& other) const {
  return std::ranges::any_of(buffers(), [&](const PythonBuffer& a) {
    return std::ranges::any_of(other.buffers(),
                               [&](const PythonBuffer& b) { return a.overlaps(b); });
  });
}

// `part` may be this rank's own block of the whole, as in NCCL's in-place calls.
void OperandArgument::check_whole_of(const OperandArgument& part, int rank, int ranks) const {
  const size_t parts = is_list_ ? 1 : ranks;
  for (const PythonBuffer& buffer : buffers()) {
    if (dtype_ == part.dtype_ && buffer.size() == part.size_ * parts) continue;
    argument_.reject((is_list_ ? "a list with " : "") + shown(buffer.size()),
                     (is_list_ ? "each like " : std::to_string(ranks) + " times ") +
                         part.argument_.name + ", which is " + part.shown(part.size_));
  }
  const std::byte* own =
      is_list_ ? buffers()[rank].get().data : operand().whole.data + rank * part.size_;
  if (overlaps(part) && part.operand().whole.data != own) {
    argument_.reject(std::string("overlapping ") + part.argument_.name,
                     "that to lie outside it, or to be this rank's own part of it");
  }
}

nb::object OperandArgument::splits(nb::handle given) const {
  if (!is_list_) return nb::borrow(given);
  if (!given.is_none()) argument_.reject("a list", "one buffer, since it has splits");
  nb::list counts;
  for (const PythonBuffer& buffer : buffers()) counts.append(buffer.size() / element_bytes(dtype_));
  return counts;
}

nb::object OperandArgument::check_all_to_all(const OperandArgument& input, nb::handle given) const {
  if (dtype_ != input.dtype_) {
    argument_.reject(shown(size_), "the dtype of data, which is " + input.shown(input.size_));
  }
  if (overlaps(input)) argument_.reject("overlapping data", "a buffer of its own");
  if (!is_list_ && !input.is_list_) return nb::borrow(given);
  const nb::object both = given.is_none() ? nb::make_tuple(given, given) : nb::borrow(given);
  return nb::make_tuple(splits(both[0]), input.splits(both[1]));
}

}  // namespace ranklink
