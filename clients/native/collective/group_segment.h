// Memory that all the members of a group on one node share. Each has two slots, which it fills in
// turn. So a small collective is one store and one wait, and needs no message.
//
// The members first run their collectives by messages. Member 0 then makes the segment and passes
// it round, and each member notes in it the collective at which it joined. A collective ends
// nowhere before it has begun everywhere, so all members see those notes by the next one, and
// switch together. If one never joins, as a rank of an earlier release does not, none switches.
#pragma once

#include "base/mapping.h"
#include "collective/program.h"
#include "progress/worker.h"

namespace ranklink {

class GroupSegment {
 public:
  static constexpr size_t kMaxMembers = 16;
  static constexpr size_t kHeaderBytes = 32;
  // With its header. The odd lines keep the members' headers out of each other's cache sets.
  static constexpr size_t kSlotBytes = (128 << 10) + 1152;

  enum class Result { kWaiting, kDone, kNeedsMessages, kMismatch };
  struct Disagreement {
    int peer;
    Signature theirs;
  };
  struct Sealed {
    int peer;
    Failure why;
  };

  GroupSegment(Worker& worker, const std::vector<int>& ranks, int member, uint64_t context)
      : worker_(worker), ranks_(ranks), member_(member), context_(context) {}

  // Call it once as each collective begins. Returns whether run() must follow.
  bool begin(uint64_t number);
  // Goes as far as it can, and sets `moved` if that is any way.
  Result run(const Task& task, const Signature& signature, bool& moved);
  const Disagreement& disagreement() const { return disagreement_; }

  bool is_in_use() const { return is_in_use_; }
  bool is_waiting() const { return is_waiting_; }
  // It needs no lock.
  bool awaits_other_cores() const { return awaits_other_cores_.load(std::memory_order_relaxed); }
  // The ranks that it waits for.
  std::vector<int> awaited() const;
  // The first member that will send no more of this group's collectives, if there is one.
  std::optional<Sealed> find_sealed() const;
  // Has a peer wake the progress thread. False if the wait has ended meanwhile.
  bool arm();
  void disarm();
  // A member that comes later must not take this one's arrival for success.
  void close();

 private:
  struct Header;
  struct Directory;

  void try_to_join(uint64_t number);
  bool can_run(const Task& task);
  bool has_written_all();
  void arrive(const Signature& signature, uint64_t variant);
  Result check_arrivals(const Signature& signature, uint64_t variant);
  bool has_arrived(size_t member) const;
  bool awaits_own_core() const;
  void wake_sleepers();
  void compute(const Task& task, const Pass& pass, const Step& step) const;
  Directory& directory() const;
  std::byte* slots(uint64_t round) const;
  Header& header(size_t member) const;

  Worker& worker_;
  const std::vector<int>& ranks_;
  const size_t member_;
  const uint64_t context_;

  std::optional<Mapping> mapping_;
  std::vector<std::shared_ptr<Channel>> channels_;  // By member, once this one has joined.
  bool is_in_use_ = false;
  bool is_armed_ = false;
  uint64_t seals_seen_ = 0;
  uint64_t frames_seen_ = 0;
  bool has_new_frames_ = false;

  uint64_t round_ = 0;  // Counts the times that the members have met.
  bool is_waiting_ = false;
  std::atomic<bool> awaits_other_cores_ = false;
  size_t arrivals_ = 0;  // The members before this one have arrived in this round.
  size_t pass_ = 0;
  uint64_t repeat_ = 0;
  size_t step_ = 0;
  bool has_met_ = false;  // In this collective.
  Disagreement disagreement_ = {};
};

}  // namespace ranklink
