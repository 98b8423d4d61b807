// Memory that is known to stay mapped, so that a transport need register it with a NIC only once.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "base/buffer.h"
#include "base/failure.h"
#include "base/fd.h"
#include "base/process.h"

namespace ranklink {

class LongLivedMemory {
 public:
  // The caller promises that the memory stays mapped while the result lives. Its registrations
  // are dropped with the result, so none is ever stale.
  static std::shared_ptr<void> declare(Buffer buffer) {
    auto& self = per_process<LongLivedMemory>();
    std::lock_guard lock(self.mutex_);
    const auto entry = self.by_start_.insert({buffer.data, {buffer}});
    return {buffer.data, [&self, entry, depth = fork_depth()](void*) {
              if (depth != fork_depth()) return;
              std::lock_guard lock(self.mutex_);
              self.by_start_.erase(entry);
            }};
  }

  // A NIC's registration of the declared memory that contains `part`, or null if none does.
  // `make` registers all of that memory. It is called once for each NIC, and may return null.
  template <class Registration, class Make>
  static std::shared_ptr<Registration> registration(const void* nic, Buffer part, Make make) {
    auto& self = per_process<LongLivedMemory>();
    std::lock_guard lock(self.mutex_);
    const auto after = self.by_start_.upper_bound(part.data);
    if (after == self.by_start_.begin()) return nullptr;
    auto& [start, entry] = *std::prev(after);
    if (!fits(part.data - start, part.size, entry.buffer.size)) return nullptr;
    const auto [known, is_new] = entry.by_nic.try_emplace(nic);
    if (is_new) known->second = make(entry.buffer);
    return std::static_pointer_cast<Registration>(known->second);
  }

 private:
  struct Entry {
    Buffer buffer;
    std::map<const void*, std::shared_ptr<void>> by_nic;
  };

  std::mutex mutex_;
  std::multimap<const std::byte*, Entry> by_start_;
};

}  // namespace ranklink
