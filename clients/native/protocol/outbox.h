#pragma once

#include "protocol/frame.h"
#include "protocol/request.h"

namespace ranklink {

// Frames on their way to the transport, in order. Payloads stay in their owners' buffers.
class Outbox {
 public:
  struct Entry {
    Frame frame;
    Buffer borrowed = {};    // The payload, unless it is `owned`.
    RequestPtr request;      // The owner of the borrowed buffer.
    bool completes = false;  // The request is done once this is written.
    bool answers = false;    // This answers the peer's Put or Get.
    uint64_t region = 0;     // The token of the region that is borrowed.
    pool::String owned;
  };

  void push(Entry entry);
  // For frames that unblock the peer, which must not queue behind bulk data.
  void push_ahead(Entry entry);
  // Returns whether any byte was written.
  bool flush(Transport& transport);
  // Fails every request and releases every buffer. Only the Hello and a frame that is partly
  // written remain, so that the stream stays readable.
  void abandon(const Failure& why);
  // Points a send's frames at the same offsets in its substitute's buffer.
  void replace(const Request& send, const RequestPtr& substitute);

  bool empty() const { return entries_.empty(); }
  size_t size() const { return entries_.size(); }
  size_t answers() const { return answers_; }
  bool borrows(uint64_t region) const;

 private:
  void admit(const Entry& entry);
  void retire(size_t bytes);
  bool front_must_finish() const;

  pool::Deque<Entry> entries_;
  size_t front_written_ = 0;
  size_t answers_ = 0;
};

}  // namespace ranklink
