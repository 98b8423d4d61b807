// Registrations that outlast their transfers, so that a buffer which is used again needs none.
#pragma once

#include <list>
#include <map>
#include <mutex>

#include "transport/verbs/device.h"
#include "transport/verbs/unmap_watcher.h"

namespace ranklink {

// A process has one. It holds only memory whose unmapping it will hear of, and drops what was used
// least recently when it is full.
class RegistrationCache {
 public:
  // Registrations of one kind can stand in for each other.
  struct Kind {
    const Device* device;
    int access;
    const void* sole_user;  // Null if any user may have them.
    auto operator<=>(const Kind&) const = default;
  };

  static RegistrationCache& get();

  // The cache works while it has users. One that leaves takes along what it was the last to use.
  void join();
  void leave(const void* user);

  // Covers the buffer, and perhaps more. Throws if it cannot be registered. No two users share a
  // key that lets a peer read.
  std::shared_ptr<Registration> find(const void* user, const std::shared_ptr<Device>& device,
                                     Buffer buffer, int access);
  void forget(const Registration& registration);
  // Returns whether there was anything to drop.
  bool clear();

 private:
  using Range = UnmapWatcher::Range;
  struct Entry {
    Kind kind;
    Range range;
    const void* last_user;
    std::shared_ptr<Registration> registration;
  };
  using Entries = std::list<Entry>;
  // By start. No range contains another, so their ends are in order too.
  using Index = std::map<uint64_t, Entries::iterator>;

  bool is_long_lived(Buffer buffer);
  void catch_up();
  Entries::iterator covering(const Kind& kind, Range range);
  void insert(Entry entry);
  void erase(Entries::iterator entry);
  void erase_overlapping(Range range);
  template <class Predicate>
  void erase_if(Predicate is_unwanted);

  // A registration that fails clears the cache, perhaps from within find().
  std::recursive_mutex mutex_;
  size_t users_ = 0;
  std::unique_ptr<UnmapWatcher> watcher_;
  Entries entries_;  // The least recently used is first.
  std::map<Kind, Index> indexes_;
  uint64_t bytes_ = 0;
};

}  // namespace ranklink
