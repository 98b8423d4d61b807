#include "binding/tensors.h"

#include <unordered_map>

#include "device/copier.h"

namespace ranklink::tensors {
namespace {

struct TensorTable {
  std::unordered_map<uint32_t, Tensor> by_number;
  std::vector<uint32_t> removed;
  uint32_t last = 0;
};

// It is never destroyed, since that would be after the interpreter has ended.
TensorTable& tensor_table() {
  static auto* table = new TensorTable;
  return *table;
}

}  // namespace

Buffer add(nb::object bytes, nb::object device, uint64_t address, uint64_t size) {
  TensorTable& table = tensor_table();
  while (table.by_number.contains(++table.last));
  const Buffer buffer{reinterpret_cast<std::byte*>(address), size, Location::kDevice, table.last};
  table.by_number.emplace(table.last, Tensor{std::move(bytes), std::move(device), buffer});
  return buffer;
}

const Tensor& of(const Buffer& buffer) { return tensor_table().by_number.at(buffer.tensor); }

// Freeing a tensor may release the GIL, so it comes after the table has changed.
void remove(const Buffer& buffer) {
  TensorTable& table = tensor_table();
  if (Copier::is_in_use(buffer.tensor)) return table.removed.push_back(buffer.tensor);
  const auto freed = table.by_number.extract(buffer.tensor);
}

void sweep() {
  for (const uint32_t number : std::exchange(tensor_table().removed, {})) {
    remove({.tensor = number});
  }
}

}  // namespace ranklink::tensors
