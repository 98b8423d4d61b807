// Learns from the kernel, through userfaultfd, when addresses stop meaning the pages that they did:
// after munmap, mremap, madvise, brk, or a mapping that replaces them.
#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "base/buffer.h"
#include "base/mailbox.h"

namespace ranklink {

class UnmapWatcher {
 public:
  struct Range {
    uint64_t start, end;
  };
  struct Ranges {
    std::span<const Range> all() const { return {ranges.data(), count}; }
    std::array<Range, 64> ranges;
    size_t count = 0;
  };

  // Null if the kernel, or a seccomp filter, does not allow it. A thread of the watcher's calls
  // `on_unmap` when there is something to take.
  static std::unique_ptr<UnmapWatcher> start(std::function<void()> on_unmap);
  ~UnmapWatcher();

  // False unless the buffer is private, anonymous memory. Any other can lose its pages to another
  // process, with no report.
  bool watch(Buffer buffer) const;
  // The kernel frees an address before it reports that. This waits briefly for such reports, and
  // returns whether take() will have them all.
  bool settle() const;
  // May cover more than was unmapped.
  Ranges take();

 private:
  UnmapWatcher(Fd events, std::function<void()> on_unmap);
  void read_events();
  void add(Range range);
  void announce();
  void stop();

  const Fd events_;
  const std::function<void()> on_unmap_;
  EventFd stop_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Ranges unmapped_;
  bool is_stopping_ = false;
  std::thread reader_, announcer_;
};

}  // namespace ranklink
