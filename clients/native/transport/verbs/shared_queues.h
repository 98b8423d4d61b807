// What all of a process's paths on one NIC share: a receive queue, completion queues and buffers.
//
// Whichever thread polls hands each completion to its path, and wakes that path's channel. A packet
// is copied out and its buffer posted again at once, so a channel that does not read holds none.
#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "base/pool.h"
#include "transport/verbs/nic_watcher.h"
#include "transport/verbs/slots.h"
#include "transport/verbs/waker.h"

namespace ranklink {

struct Completion {
  enum Kind { kSent, kChain, kProbe, kUnsignalled, kReceived, kReceivedShared };

  // A work request's id is its kind, plus a slot's address or a number of slots.
  static uint64_t id(Kind kind, uint32_t queue = 0) { return queue * Slots::kBytes | kind; }
  static uint64_t id(Kind kind, std::byte* slot) { return reinterpret_cast<uint64_t>(slot) | kind; }

  Kind kind;
  bool is_success;
  uint32_t queue;  // Of a chain.
  pool::String packet;
};

class SharedQueues final : NicWatcher::Listener {
  struct CompletionQueue {
    Owned<ibv_cq> queue;
    size_t room;
    size_t members = 0;
    bool is_armed = false;
  };

 public:
  static constexpr size_t kBounceBytes = 32 << 10;

  // A path's place here. Only this class touches the fields, under its lock.
  class Member {
    friend SharedQueues;
    int port = 0;
    CompletionQueue* completions = nullptr;
    size_t room = 0;
    ibv_qp* receiver = nullptr;  // Set if it has a receive queue of its own,
    uint32_t key = 0;            // with buffers under this key.
    std::shared_ptr<Waker> waker;
    std::vector<Completion> pending;
    std::string error;
    bool has_last_wqe = false;
  };

  static std::shared_ptr<SharedQueues> of(const std::shared_ptr<Device>& device);
  explicit SharedQueues(std::shared_ptr<Device> device);

  // Null if the NIC has no shared receive queues.
  ibv_srq* receive_queue() const { return receives_.get(); }
  // The most completions that a member may have outstanding.
  size_t largest_room() const { return device_->attributes().max_cqe - shared_receives_; }
  size_t queue_pair_count();

  // Returns a completion queue in which `room` entries are kept for the member. An overrun would
  // break every path on it.
  ibv_cq* join(Member& member, int port, size_t room);
  void add_queue_pair(Member& member, uint32_t number);
  // Where there is no shared receive queue, gives the queue pair these slots. Returns an errno
  // value.
  int receive_on(Member& member, ibv_qp* queue, const Slots& slots, size_t first, size_t count);
  void set_waker(Member& member, std::shared_ptr<Waker> waker);
  // Call this before destroying the queue pair, and leave() after the last.
  void remove_queue_pair(uint32_t number);
  void leave(Member& member);

  // Polls, and moves the member's completions to `into`. Sets `error`, if it is empty, once the
  // member has failed.
  void collect(Member& member, std::vector<Completion>& into, std::string& error);
  void request_event();
  bool is_broken();
  // Whether a stopped queue pair may still hold a shared receive, which destroying it would lose.
  bool may_hold_receive(const Member& member, Duration waited);

  uint32_t key() const { return slots_->key(); }
  // Null unless more are free than the caller holds, so that stalled paths leave some for others.
  std::byte* borrow_slot(size_t held);
  void return_slot(std::byte* slot);
  // Null if none is free.
  std::byte* borrow_bounce();
  void return_bounce(std::byte* bounce);
  // For reads whose bytes do not matter.
  std::byte* scratch() const { return slots_->at(0); }

 private:
  void make_buffers(size_t scale);
  void make_receive_queue(size_t first);
  int post_shared(std::byte* slot);
  void arm();
  void dispatch();
  void deliver(const ibv_wc& completion);
  void fail(Member& member, const std::string& reason);
  void break_all(const std::string& reason);
  Member* member_of(uint32_t number) const;

  bool on_wake() override;
  void on_async_event(const ibv_async_event& event) override;
  void on_gone() override;
  void check_ports() override;

  const std::shared_ptr<Device> device_;
  std::optional<Slots> slots_;
  size_t shared_receives_ = 0;
  Owned<ibv_comp_channel> events_;
  Owned<ibv_srq> receives_;

  std::mutex mutex_;
  std::list<CompletionQueue> completions_;
  std::unordered_map<uint32_t, Member*> members_;  // By queue pair number.
  std::vector<std::byte*> free_slots_;
  std::vector<std::byte*> free_bounces_;
  std::string error_;
  bool was_polled_ = false;  // By a channel that is awake, since the watcher last looked.
  std::optional<bool> reports_last_wqe_;

  std::optional<NicWatcher> watcher_;
};

}  // namespace ranklink
