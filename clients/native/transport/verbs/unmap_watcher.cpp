#include "transport/verbs/unmap_watcher.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <optional>

#include "base/clock.h"
#include "base/process.h"

namespace ranklink {
namespace {

// The wheel's kernel headers are older than these two.
constexpr int kUserModeOnly = 1;
constexpr uint64_t kWriteProtectMode = 2;
constexpr Duration kSettleTimeout = 5ms;

// The whole mappings that hold a buffer, if all are private, anonymous and writable. To watch part
// of a mapping would split it, and mremap refuses one that is split.
std::optional<UnmapWatcher::Range> anonymous_mappings(Buffer buffer) {
  const std::unique_ptr<FILE, int (*)(FILE*)> maps(fopen("/proc/self/maps", "re"), fclose);
  uint64_t first = UINT64_MAX, start, end, inode;
  char mode[5];
  while (maps && fscanf(maps.get(), "%" SCNx64 "-%" SCNx64 " %4s %*s %*s %" SCNu64 "%*[^\n]",
                        &start, &end, mode, &inode) == 4) {
    if (end <= buffer.address()) continue;
    if (inode != 0 || mode[1] != 'w' || mode[3] != 'p') break;
    first = std::min(first, start);
    if (end >= buffer.address() + buffer.size) return {{first, end}};
  }
  return std::nullopt;
}

}  // namespace

std::unique_ptr<UnmapWatcher> UnmapWatcher::start(std::function<void()> on_unmap) {
  // From Linux 5.11 an unprivileged process needs this flag, and earlier kernels refuse it.
  int number = syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | kUserModeOnly);
  if (number < 0 && errno == EINVAL) number = syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK);
  if (number < 0) return nullptr;
  Fd events(number);
  uffdio_api api{
      .api = UFFD_API,
      .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_EVENT_REMOVE};
  if (ioctl(number, UFFDIO_API, &api) != 0 || !(api.features & UFFD_FEATURE_PAGEFAULT_FLAG_WP)) {
    return nullptr;
  }
  try {
    return std::unique_ptr<UnmapWatcher>(new UnmapWatcher(std::move(events), std::move(on_unmap)));
  } catch (const std::system_error&) {
    return nullptr;  // The process may have no more threads.
  }
}

UnmapWatcher::UnmapWatcher(Fd events, std::function<void()> on_unmap)
    : events_(std::move(events)), on_unmap_(std::move(on_unmap)) {
  reader_ = std::thread([this] { read_events(); });
  try {
    announcer_ = std::thread([this] { announce(); });
  } catch (...) {
    stop();
    throw;
  }
}

UnmapWatcher::~UnmapWatcher() { stop(); }

void UnmapWatcher::stop() {
  {
    std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_one();
  if (announcer_.joinable()) announcer_.join();
  stop_.signal();
  reader_.join();
}

// No page is ever write-protected, so this mode brings the events and no page faults.
bool UnmapWatcher::watch(Buffer buffer) const {
  const auto mappings = anonymous_mappings(buffer);
  if (!mappings) return false;
  uffdio_register wanted{.range = {mappings->start, mappings->end - mappings->start},
                         .mode = kWriteProtectMode};
  return ioctl(events_.get(), UFFDIO_REGISTER, &wanted) == 0;
}

// The kernel refuses an empty range with EINVAL, but with EAGAIN while a report is on its way.
bool UnmapWatcher::settle() const {
  for (const Time start = Clock::now();; std::this_thread::yield()) {
    uffdio_zeropage nothing{};
    if (ioctl(events_.get(), UFFDIO_ZEROPAGE, &nothing) != 0 && errno == EINVAL) return true;
    if (Clock::now() - start > kSettleTimeout) return false;
  }
}

UnmapWatcher::Ranges UnmapWatcher::take() {
  std::lock_guard lock(mutex_);
  Ranges taken;
  taken.count = std::exchange(unmapped_.count, 0);
  std::copy_n(unmapped_.ranges.begin(), taken.count, taken.ranges.begin());
  return taken;
}

// A thread that unmaps memory sleeps until its event is read, and may hold malloc's lock or any
// other. So this thread never allocates or frees, and leaves the work to the other.
void UnmapWatcher::read_events() {
  become_background_thread("ranklink-unmap");
  pollfd ready[] = {{events_.get(), POLLIN}, {stop_.fd(), POLLIN}};
  while (poll(ready, 2, -1) < 0 || !ready[1].revents) {
    // The read wakes the unmapping thread, whose next take() must find the range.
    std::lock_guard lock(mutex_);
    uffd_msg event;
    if (read(events_.get(), &event, sizeof event) != sizeof event) continue;
    const uint64_t from = event.arg.remap.from, length = event.arg.remap.len;
    add(event.event == UFFD_EVENT_REMAP ? Range{from, from + length}
                                        : Range{event.arg.remove.start, event.arg.remove.end});
    changed_.notify_one();
  }
  // A thread frees memory as it ends, so the watch must end first. This closes it with no lock.
  dup3(stop_.fd(), events_.get(), O_CLOEXEC);
}

void UnmapWatcher::add(Range range) {
  if (unmapped_.count == unmapped_.ranges.size()) {
    const Range last = unmapped_.ranges[--unmapped_.count];
    range = {std::min(last.start, range.start), std::max(last.end, range.end)};
  }
  unmapped_.ranges[unmapped_.count++] = range;
}

void UnmapWatcher::announce() {
  become_background_thread("ranklink-unpin");
  for (;; on_unmap_()) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return unmapped_.count > 0 || is_stopping_; });
    if (is_stopping_) return;
  }
}

}  // namespace ranklink
