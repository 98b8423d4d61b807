#include "transport/verbs/registrar.h"

#include <algorithm>
#include <tuple>

#include "base/process.h"
#include "transport/long_lived.h"
#include "transport/verbs/registration_cache.h"

namespace ranklink {
namespace {

int ordering_of(const Path& path) {
  return path.settings().relaxed_ordering ? IBV_ACCESS_RELAXED_ORDERING : 0;
}

// A region stays mapped while any channel has its registration, so its address identifies it.
class PublishedRegions {
 public:
  std::shared_ptr<Registration> find(const Path& path, Buffer buffer) {
    const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                       ordering_of(path);
    const Key key{path.device().get(), buffer.address(), buffer.size, access};
    std::lock_guard lock(mutex_);
    if (auto shared = by_key_[key].lock()) return shared;
    if (by_key_.size() > 2 * live_) {
      std::erase_if(by_key_, [](const auto& entry) { return entry.second.expired(); });
      live_ = by_key_.size();
    }
    auto added = std::make_shared<Registration>(path.device(), buffer, access);
    by_key_[key] = added;
    return added;
  }

 private:
  using Key = std::tuple<const Device*, uint64_t, uint64_t, int>;

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Registration>> by_key_;
  size_t live_ = 0;  // At the last sweep.
};

}  // namespace

Registrar::Registrar() { RegistrationCache::get().join(); }

Registrar::~Registrar() {
  if (fork_depth_ == fork_depth()) RegistrationCache::get().leave(this);
}

std::shared_ptr<Registration> Registrar::find(const Path& path, Buffer buffer, Use use,
                                              const ByPath& so_far) const {
  for (const auto& known : so_far) {
    if (known && known->device() == path.device()) return known;
  }
  if (use == Use::kRegion) return per_process<PublishedRegions>().find(path, buffer);
  const int access = use == Use::kMessage  ? IBV_ACCESS_REMOTE_READ
                     : use == Use::kTarget ? IBV_ACCESS_LOCAL_WRITE
                                           : 0;
  return RegistrationCache::get().find(this, path.device(), buffer, access | ordering_of(path));
}

std::shared_ptr<Registration> Registrar::long_lived(const Path& path, Buffer buffer) {
  const auto make = [&](Buffer all) -> std::shared_ptr<Registration> {
    try {
      return std::make_shared<Registration>(path.device(), all,
                                            IBV_ACCESS_LOCAL_WRITE | ordering_of(path));
    } catch (const Failure&) {
      return nullptr;  // The part that a transfer needs may still fit under RLIMIT_MEMLOCK.
    }
  };
  return LongLivedMemory::registration<Registration>(path.device().get(), buffer, make);
}

void Registrar::revoke_message(ByPath registrations) {
  for (const auto& each : registrations) {
    if (!each) continue;
    RegistrationCache::get().forget(*each);
    each->revoke();
  }
}

bool Registrar::revoke_region(ByPath registrations) {
  std::array<std::weak_ptr<Registration>, kMaxPaths> left;
  std::ranges::copy(registrations, left.begin());
  registrations = {};
  return std::ranges::all_of(left, [](const auto& each) { return each.expired(); });
}

}  // namespace ranklink
