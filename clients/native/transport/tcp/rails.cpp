// The stream is striped over the rails in turn. Both ends know the stripes' sizes, so a byte's
// position says which rail has it, and stripes need no header or reordering.
#include <algorithm>

#include "base/poller.h"
#include "transport/tcp/tcp.h"

namespace ranklink {
namespace {

// The stripe of the rail with the largest weight. It fits a socket's buffer, so that all rails are
// busy at once.
constexpr uint64_t kWidestStripe = 64 << 10;

class Rails final : public Transport {
 public:
  explicit Rails(std::vector<Rail> rails) {
    const uint64_t widest =
        std::max(std::ranges::max_element(rails, {}, &Rail::weight)->weight, 1u);
    for (Rail& rail : rails) {
      const size_t stripe = std::max<uint64_t>(kWidestStripe * rail.weight / widest, 1);
      connections_.push_back({open_tcp(std::move(rail.socket)), stripe});
    }
    reading_ = writing_ = {0, connections_[0].stripe};
  }

  size_t write(std::span<const Buffer> pieces) override {
    size_t total = 0;
    for (Source source(pieces); !source.empty();) {
      stripe_.clear();
      size_t size = 0;
      for (; !source.empty() && size < writing_.left; size += stripe_.back().size) {
        stripe_.push_back(source.next(writing_.left - size));
      }
      const size_t written = at(writing_).write(stripe_);
      advance(writing_, written);
      total += written;
      if (written < size) break;
    }
    return total;
  }

  size_t read(Sink& sink, size_t size) override {
    const size_t got = at(reading_).read(sink, std::min(size, reading_.left));
    advance(reading_, got);
    return got;
  }

  bool delivered() override {
    return std::ranges::all_of(connections_,
                               [](Connection& connection) { return connection.tcp->delivered(); });
  }

  // One dead rail stops the whole stream.
  Silence silence() override {
    Silence longest;
    for (Connection& connection : connections_) {
      const Silence silence = connection.tcp->silence();
      if (silence.unanswered > 0 && silence.length > longest.length) longest = silence;
    }
    return longest;
  }

  int fd() const override { return poller_.fd(); }
  void on_event() override { at(reading_).on_event(); }

  // Only the rails that have the next stripe in each direction can make progress.
  uint32_t stop_polling(bool writing) override {
    if (at(reading_).stop_polling(false) == 0) return 0;
    for (size_t index = 0; index < connections_.size(); ++index) {
      uint32_t events = 0;
      if (index == reading_.index) events |= EPOLLIN;
      if (writing && index == writing_.index) events |= EPOLLOUT;
      Connection& connection = connections_[index];
      poller_.watch(connection.tcp->fd(), std::exchange(connection.watched, events), events);
    }
    return EPOLLIN;
  }

  bool is_armed() const override { return connections_[reading_.index].watched & EPOLLIN; }

  size_t eager_limit() const override { return connections_[0].tcp->eager_limit(); }

 private:
  struct Connection {
    std::unique_ptr<Transport> tcp;
    size_t stripe;
    uint32_t watched = 0;
  };
  struct Position {
    size_t index;
    size_t left;
  };

  Transport& at(const Position& position) const { return *connections_[position.index].tcp; }

  void advance(Position& position, size_t bytes) const {
    if ((position.left -= bytes) > 0) return;
    position.index = (position.index + 1) % connections_.size();
    position.left = connections_[position.index].stripe;
  }

  std::vector<Connection> connections_;
  Poller poller_;
  Position reading_;
  Position writing_;
  std::vector<Buffer> stripe_;
};

}  // namespace

std::unique_ptr<Transport> open_rails(std::vector<Rail> rails) {
  if (rails.size() == 1) return open_tcp(std::move(rails[0].socket));
  return std::make_unique<Rails>(std::move(rails));
}

}  // namespace ranklink
