#include "transport/verbs/registration_cache.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <vector>

#include "base/process.h"
#include "transport/long_lived.h"

namespace ranklink {
namespace {

constexpr size_t kMaxCachedRegistrations = 16384;

uint64_t lockable_bytes() {
  __user_cap_header_struct self{_LINUX_CAPABILITY_VERSION_3};
  __user_cap_data_struct held[_LINUX_CAPABILITY_U32S_3] = {};
  syscall(SYS_capget, &self, held);
  rlimit limit;
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return held[0].effective & CAP_TO_MASK(CAP_IPC_LOCK) ? RLIM_INFINITY : limit.rlim_cur;
}

// Queues, regions and other libraries need locked memory too.
uint64_t max_cached_bytes() {
  static const uint64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(lockable_bytes() / 2, memory / 4);
}

UnmapWatcher::Range range_of(Buffer buffer) {
  return {buffer.address(), buffer.address() + buffer.size};
}

}  // namespace

// A fork empties the cache. From Linux 5.12 it would have to copy every registered page. Before
// that, the parent could lose those pages or, with RDMAV_FORK_SAFE, the child would lack them.
RegistrationCache& RegistrationCache::get() {
  auto& cache = per_process<RegistrationCache>();
  [[maybe_unused]] static const int hooked = pthread_atfork(
      [] {
        get().mutex_.lock();
        get().clear();
      },
      [] { get().mutex_.unlock(); }, nullptr);
  return cache;
}

void RegistrationCache::join() {
  std::lock_guard lock(mutex_);
  if (users_ == 0) watcher_ = UnmapWatcher::start([this] { catch_up(); });
  ++users_;
}

void RegistrationCache::leave(const void* user) {
  std::unique_ptr<UnmapWatcher> unused;  // Its thread may be waiting for the lock.
  std::lock_guard lock(mutex_);
  erase_if([&](const Entry& entry) { return entry.last_user == user; });
  if (--users_ == 0) unused = std::move(watcher_);
}

std::shared_ptr<Registration> RegistrationCache::find(const void* user,
                                                      const std::shared_ptr<Device>& device,
                                                      Buffer buffer, int access) {
  const Kind kind{device.get(), access, access & IBV_ACCESS_REMOTE_READ ? user : nullptr};
  const bool stays_mapped = is_long_lived(buffer);
  std::unique_lock lock(mutex_);
  const bool is_current = !watcher_ || watcher_->settle();
  catch_up();
  if (const auto entry = covering(kind, range_of(buffer)); is_current && entry != entries_.end()) {
    entries_.splice(entries_.end(), entries_, entry);
    entry->last_user = user;
    return entry->registration;
  }
  const uint64_t limit = max_cached_bytes();
  if (!is_current || buffer.size > limit ||
      !(stays_mapped || (watcher_ && watcher_->watch(buffer)))) {
    lock.unlock();
    return std::make_shared<Registration>(device, buffer, access);
  }
  while (bytes_ + buffer.size > limit || entries_.size() == kMaxCachedRegistrations) {
    erase(entries_.begin());
  }
  // Without write access, an untouched page could be pinned as the shared page of zeros.
  auto added = std::make_shared<Registration>(device, buffer, access | IBV_ACCESS_LOCAL_WRITE);
  insert({kind, range_of(buffer), user, added});
  return added;
}

// Such memory needs no watching, since the cache is told when it ends.
bool RegistrationCache::is_long_lived(Buffer buffer) {
  const auto on_end = [this](Buffer all) {
    return std::shared_ptr<void>(this, [this, all](void*) {
      std::lock_guard lock(mutex_);
      erase_overlapping(range_of(all));
    });
  };
  return LongLivedMemory::registration<void>(this, buffer, on_end) != nullptr;
}

void RegistrationCache::forget(const Registration& registration) {
  std::lock_guard lock(mutex_);
  erase_if([&](const Entry& entry) { return entry.registration.get() == &registration; });
}

bool RegistrationCache::clear() {
  std::lock_guard lock(mutex_);
  const bool had_any = !entries_.empty();
  erase_if([](const Entry&) { return true; });
  return had_any;
}

void RegistrationCache::catch_up() {
  std::lock_guard lock(mutex_);
  if (!watcher_) return;
  const UnmapWatcher::Ranges unmapped = watcher_->take();
  for (const Range& range : unmapped.all()) erase_overlapping(range);
}

RegistrationCache::Entries::iterator RegistrationCache::covering(const Kind& kind, Range range) {
  const auto index = indexes_.find(kind);
  if (index == indexes_.end()) return entries_.end();
  const auto after = index->second.upper_bound(range.start);
  if (after == index->second.begin()) return entries_.end();
  const auto entry = std::prev(after)->second;
  return entry->range.end >= range.end ? entry : entries_.end();
}

void RegistrationCache::insert(Entry entry) {
  const auto [start, end] = entry.range;
  std::vector<Entries::iterator> contained;
  const Index& index = indexes_[entry.kind];
  for (auto at = index.lower_bound(start); at != index.end() && at->second->range.end <= end;
       ++at) {
    contained.push_back(at->second);
  }
  for (const auto each : contained) erase(each);
  bytes_ += end - start;
  entries_.push_back(std::move(entry));
  indexes_[entries_.back().kind][start] = std::prev(entries_.end());
}

// A transfer that has the registration keeps it until it ends.
void RegistrationCache::erase(Entries::iterator entry) {
  const auto index = indexes_.find(entry->kind);
  index->second.erase(entry->range.start);
  if (index->second.empty()) indexes_.erase(index);
  bytes_ -= entry->range.end - entry->range.start;
  entries_.erase(entry);
}

void RegistrationCache::erase_overlapping(Range range) {
  std::vector<Entries::iterator> overlapping;
  for (const auto& [kind, index] : indexes_) {
    for (auto at = std::make_reverse_iterator(index.lower_bound(range.end));
         at != index.rend() && at->second->range.end > range.start; ++at) {
      overlapping.push_back(at->second);
    }
  }
  for (const auto each : overlapping) erase(each);
}

template <class Predicate>
void RegistrationCache::erase_if(Predicate is_unwanted) {
  for (auto next = entries_.begin(); next != entries_.end();) {
    if (const auto entry = next++; is_unwanted(*entry)) erase(entry);
  }
}

}  // namespace ranklink
