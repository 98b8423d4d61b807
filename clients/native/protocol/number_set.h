#pragma once

#include <cstdint>
#include <map>

namespace ranklink {

// A set of integers, stored as runs of consecutive ones.
class NumberSet {
 public:
  bool contains(uint64_t number) const {
    const auto run = runs_.lower_bound(number);
    return run != runs_.end() && run->second <= number;
  }

  void insert(uint64_t number) {
    if (contains(number)) return;
    uint64_t first = number;
    if (const auto below = runs_.extract(number - 1)) first = below.mapped();
    const auto above = runs_.lower_bound(number);
    const bool joins_above = above != runs_.end() && above->second == number + 1;
    runs_[joins_above ? above->first : number] = first;
  }

 private:
  std::map<uint64_t, uint64_t> runs_;  // Each run's first number, by its last.
};

}  // namespace ranklink
