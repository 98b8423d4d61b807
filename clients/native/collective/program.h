// A program is one rank's schedule for a collective, as Python has compiled it to tables of steps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "collective/kernels.h"
#include "transport/transport.h"

namespace ranklink {

// The last two are a group's segment: the slots of the round that has met, and those of the next.
enum class Area : uint8_t { kInput, kOutput, kScratch, kSlots, kNextSlots };

struct AreaOffset {
  Area area;
  uint64_t offset;
};

struct Step {
  enum class Kind : uint8_t {
    kSend,     // left
    kReceive,  // target
    kReduce,   // target = left ⊕ what arrives
    kCopy,     // target = left
    kCombine,  // target = left ⊕ right
    kDivide,   // target, if the operation is an average
    kArrive,   // In a segment: shows the others that this member's slot is filled.
    kAwait,    // In a segment: waits until all have arrived.
  };
  // Which earlier steps must have ended before this one starts.
  enum class After : uint8_t { kNothing, kReceives, kEverything };

  Kind kind;
  After after;
  int peer;  // Its rank in the job.
  uint64_t bytes;
  AreaOffset target;
  AreaOffset left;
  AreaOffset right;
};

// Steps that are run again and again, each time further along the input and the output.
struct Pass {
  std::vector<Step> steps;
  uint64_t repeats;
  uint64_t stride;
};

struct Program {
  // The same collective, for members that share a segment. They use it only if all have one, with
  // the same variant.
  struct InSegment {
    std::vector<Pass> passes;
    uint64_t variant;
  };

  std::vector<Pass> passes;
  uint64_t scratch_bytes;
  uint16_t algorithm;
  // Unless it is empty, it replaces `passes` in a group whose members all have shortcuts.
  std::vector<Pass> shortcut;
  uint64_t shortcut_scratch_bytes;  // A plan's caller need not provide these.
  // For an all-to-all. If all have even splits, each has seen any mismatch before the last pass.
  bool has_even_splits;
  std::optional<InSegment> in_segment;
};

// A signature carries these numbers.
enum class Operation : uint8_t {
  kBarrier,
  kAllReduce,
  kReduce,
  kBroadcast,
  kAllGather,
  kReduceScatter,
  kGather,
  kScatter,
  kAllToAll,
};

// The arguments on which all ranks must agree. A message matches only a receive with its signature.
struct Signature {
  static constexpr unsigned kNumberShift = 40;

  // number (24 bits), operation (4), reduce op (4), algorithm (12), root (20)
  uint64_t tag = 0;
  // dtype (16), count (48)
  uint64_t detail = 0;

  bool operator==(const Signature&) const = default;

  static Signature of(Operation operation, ReduceOp op, uint16_t algorithm, int root,
                      uint16_t dtype, uint64_t count) {
    return {uint64_t(operation) << 36 | uint64_t(op) << 32 | uint64_t{algorithm} << 20 | root,
            uint64_t{dtype} << 48 | count};
  }
};

// An input or an output: one buffer, or a list of blocks that count as laid end to end.
struct Operand {
  Buffer whole = {};
  std::shared_ptr<const std::vector<Extent>> blocks;

  // No step crosses from one block into the next.
  Buffer slice(uint64_t offset, uint64_t size) const {
    if (!blocks) return whole.slice(offset, size);
    const Extent& block = std::ranges::upper_bound(*blocks, offset, {}, &Extent::offset)[-1];
    return block.local.slice(offset - block.offset, size);
  }
};

// A program with its buffers.
struct Task {
  // A recorded send or receive is a task too, and its tag is the user's.
  enum class Kind : uint8_t { kCollective, kMessage, kBackgroundMessage, kWait };

  Kind kind = Kind::kCollective;
  std::shared_ptr<const Program> program;
  Signature signature;
  Operand input;
  Operand output;
  uint16_t dtype = 0;
  Kernel kernel = nullptr;
  int divisor = 1;
  size_t awaited = 0;  // For a wait: the task that began its message.
  // For a collective: whether an operand is on a device, and what must then be copied.
  bool has_device = false;
  bool reads_output = false;
  bool writes_output = false;

  const Operand& operand(Area area) const { return area == Area::kInput ? input : output; }
};

// The tasks that `group.capture()` has recorded for a plan.
struct Recording {
  std::vector<Task> tasks;
  Buffer scratch = {};
};

}  // namespace ranklink
