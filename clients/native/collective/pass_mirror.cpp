#include "collective/pass_mirror.h"

namespace ranklink {

PassMirror::PassMirror(DeviceUser& device, const Task& task, const Pass& pass)
    : device_(device), task_(task), pass_(pass) {
  std::vector<Range> touched;
  for (const Step& step : pass.steps) {
    for (const AreaOffset where : {step.target, step.left, step.right}) {
      if (step.bytes > 0 && where.area != Area::kScratch &&
          task.operand(where.area).slice(where.offset, step.bytes).is_on_device()) {
        touched.push_back({where.area, where.offset, step.bytes});
      }
    }
  }
  std::ranges::sort(touched, {}, [](const Range& r) { return std::pair(r.area, r.offset); });
  for (const Range& range : touched) {
    Range* last = ranges_.empty() || ranges_.back().area != range.area ? nullptr : &ranges_.back();
    // Neighbours in a list of blocks may be in different tensors.
    const bool joins_neighbours = !task.operand(range.area).blocks;
    if (last && range.offset < last->offset + last->size + joins_neighbours) {
      last->size = std::max(last->size, range.offset + range.size - last->offset);
    } else {
      ranges_.push_back(range);
    }
  }
  for (Range& range : ranges_) {
    range.position = window_bytes_;
    window_bytes_ += range.size;
  }
}

Buffer PassMirror::on_device(const Range& range, uint64_t repeat) const {
  return task_.operand(range.area).slice(repeat * pass_.stride + range.offset, range.size);
}

Chunk PassMirror::part(const Chunk& chunk, const Range& range) {
  return {chunk.buffer.slice(range.position, range.size), chunk.owner, chunk.is_pinned};
}

bool PassMirror::load() {
  collect_stores();
  PinnedPool& pool = device_.copier().pool();
  while (repeat_ + windows_.size() < pass_.repeats && storing_bytes_ <= kMaxStagedBytes &&
         (windows_.size() < 2 || windows_.size() * window_bytes_ < kMaxStagedBytes)) {
    std::optional<Chunk> chunk = pool.try_take(window_bytes_);
    if (!chunk && !(windows_.empty() && stores_.empty())) break;
    Window window{chunk ? std::move(*chunk) : Chunk::pageable(window_bytes_)};
    for (const Range& range : ranges_) {
      if (range.area == Area::kOutput && !task_.reads_output) continue;
      window.loads.push_back(device_.copier().download(
          part(window.chunk, range), on_device(range, repeat_ + windows_.size())));
    }
    windows_.push_back(std::move(window));
  }
  if (windows_.empty()) return false;
  auto& loads = windows_.front().loads;
  while (!loads.empty() && device_.has_succeeded(*loads.back())) loads.pop_back();
  return loads.empty();
}

std::optional<Buffer> PassMirror::find(AreaOffset where, uint64_t size) const {
  const auto after = std::ranges::upper_bound(
      ranges_, std::pair(where.area, where.offset), {},
      [](const Range& range) { return std::pair(range.area, range.offset); });
  if (after == ranges_.begin()) return std::nullopt;
  const Range& range = after[-1];
  if (range.area != where.area || !fits(where.offset - range.offset, size, range.size)) {
    return std::nullopt;
  }
  return windows_.front().chunk.buffer.slice(range.position + where.offset - range.offset, size);
}

void PassMirror::store() {
  for (const Range& range : ranges_) {
    if (range.area != Area::kOutput || !task_.writes_output) continue;
    stores_.push_back(
        device_.copier().upload(on_device(range, repeat_), part(windows_.front().chunk, range)));
    storing_bytes_ += range.size;
  }
  windows_.pop_front();
  ++repeat_;
}

void PassMirror::collect_stores() {
  for (; !stores_.empty() && device_.has_succeeded(*stores_.front()); stores_.pop_front()) {
    storing_bytes_ -= stores_.front()->from.size;
  }
}

bool PassMirror::is_stored() {
  collect_stores();
  return stores_.empty();
}

}  // namespace ranklink
