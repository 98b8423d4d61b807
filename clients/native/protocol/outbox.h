#pragma once

#include "protocol/channel_state.h"
#include "protocol/frame.h"
#include "protocol/request.h"

namespace ranklink {

// Frames on their way to the transport, in order. Payloads stay in their owners' buffers. Those
// on a device are copied to the host a little ahead of their turn.
//
// A transport that heals may have to write a frame again. It copies most frames for that. Large
// payloads are lent to it instead, and their entries stay here until it has finished with them.
class Outbox {
 public:
  explicit Outbox(const ChannelState& state) : state_(state) {}

  struct Entry {
    Frame frame;
    Buffer borrowed = {};    // The payload, unless it is `owned`.
    RequestPtr request;      // The owner of the borrowed buffer.
    bool completes = false;  // The request is done once this is written.
    bool answers = false;    // This answers the peer's Put or Get.
    uint64_t region = 0;     // The token of the region that is borrowed.
    pool::String owned;
    DeviceWorkPtr after;  // The copy that fills the borrowed buffer, which it owns.
  };

  void push(Entry entry);
  // For frames that unblock the peer, which must not queue behind bulk data.
  void push_ahead(Entry entry);
  // Returns whether any byte was written, or any entry has ended.
  bool flush(Transport& transport);
  // Ends the entries whose lent payloads the transport has returned, and says if there were any.
  bool settle();
  // Has the transport return the payloads that lie in a region at once.
  void recall(uint64_t region);
  // Fails every request and releases every buffer. Only the Hello and a frame that is partly
  // written remain, so that the stream stays readable.
  void abandon(const Failure& why);
  // Points a send's frames at the same offsets in its substitute's buffer.
  void replace(const Request& send, const RequestPtr& substitute);

  bool empty() const { return entries_.empty(); }
  // Whether only the transport keeps the next byte from being written.
  bool is_writable() const { return !empty() && !awaits_device_; }
  size_t size() const { return entries_.size(); }
  size_t answers() const { return answers_; }
  // How many frames were ever pushed. It needs no lock.
  uint64_t pushed() const { return pushed_.load(std::memory_order_relaxed); }
  bool borrows(uint64_t region) const;
  bool has_lent_sends() const;

 private:
  struct Lent {
    Entry entry;
    uint64_t end;  // Its position in the stream.
  };

  bool write(Transport& transport);
  bool is_lent(const Entry& entry) const;
  void recall_all();
  void admit(Entry& entry);
  void stage();
  void retire(size_t bytes);
  bool front_must_finish() const;

  const ChannelState& state_;
  pool::Deque<Entry> entries_;
  bool has_device_payloads_ = false;
  bool awaits_device_ = false;  // The first entry's payload is not on the host yet.
  size_t front_written_ = 0;
  size_t answers_ = 0;
  uint64_t retired_bytes_ = 0;
  std::atomic<uint64_t> pushed_ = 0;
  pool::Deque<Lent> lent_;
};

}  // namespace ranklink
