#pragma once

#include "base/failure.h"
#include "base/pool.h"
#include "device/pinned_pool.h"
#include "protocol/frame.h"
#include "transport/transport.h"

namespace ranklink {

// The frame that is being read. Its payload is discarded unless it is given a destination.
class InboundFrame {
 public:
  const Frame& frame() const { return frame_; }
  bool has_header() const { return header_read_ == sizeof(Frame); }
  size_t left() const { return left_; }

  // Both return whether any byte arrived.
  bool read_header(Transport& transport) {
    Sink sink(host_buffer(&frame_, sizeof frame_).after(header_read_));
    const size_t got = transport.read(sink, sizeof frame_ - header_read_);
    header_read_ += got;
    return got > 0;
  }
  bool read_payload(Transport& transport) {
    const size_t got = transport.read(sink_, left_);
    left_ -= got;
    return got > 0;
  }

  void begin_payload() {
    require(frame_.payload <= kMaxPayload, "a frame is too long");
    left_ = frame_.payload;
    sink_ = {};
  }
  // Sets the destination of the bytes that are left.
  void read_into(const Sink& sink) {
    sink_ = sink;
    staged_.reset();
  }
  void read_as_text() {
    text_.resize(frame_.payload);
    sink_ = Sink(host_buffer(text_.data(), text_.size()));
  }
  void next() { header_read_ = 0; }

  // A payload for a device is read into a chunk of host memory first.
  struct Staged {
    Buffer target;
    Chunk chunk;
  };
  bool is_for_device() const { return sink_.destination().is_on_device(); }
  void stage(PinnedPool& pool) {
    staged_ = {sink_.destination(), pool.take(left_)};
    sink_ = Sink(staged_->chunk.buffer);
  }
  bool is_staged() const { return staged_.has_value(); }
  // Returns the bytes that have arrived. The rest are discarded, unless read_into() follows.
  Staged take_staged() {
    Staged staged = std::move(*staged_);
    staged.chunk.buffer.size -= left_;
    read_into({});
    return staged;
  }

  const pool::String& text() const { return text_; }
  pool::String take_text() { return std::exchange(text_, {}); }
  // The failure that a Close, Seal or Refuse carries.
  Failure reason(uint32_t code, const char* violation = "a frame has an unknown reason") const {
    require(code <= static_cast<uint32_t>(kLastCode), violation);
    return {static_cast<Code>(code), std::string(text_)};
  }

 private:
  Frame frame_ = {};
  size_t header_read_ = 0;
  size_t left_ = 0;
  Sink sink_;
  pool::String text_;
  std::optional<Staged> staged_;
};

}  // namespace ranklink
