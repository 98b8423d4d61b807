// The memory that the peer's NIC may reach.
//
// HIXL's client sees only what was registered before it connected, and nothing may be unregistered
// while it is connected. So the peer sends Attach before each connection, which is when blocks are
// registered, and is sent Detach when one must go.
#pragma once

#include <unordered_map>

#include "transport/ascend/half.h"

namespace ranklink::ascend {

class Server final : public Half {
 public:
  Server(std::shared_ptr<Paths> paths, Fd socket, std::vector<Fd> port_claims)
      : Half(std::move(paths), std::move(socket)), port_claims_(std::move(port_claims)) {}

  std::unique_ptr<RemoteAccess::Exposure> expose(Buffer buffer, RemoteAccess::Use use);
  // Returns once the peer's NIC can write nothing more.
  void stop();

 private:
  struct Exposure;
  struct Wanted {
    BlockPtr block;
    size_t exposures = 0;
  };
  struct Registration {
    Registration(BlockPtr block, EventFd& wakeup) : hold(std::move(block), wakeup) {}
    Hold hold;
    Cann::Handle handle = nullptr;
  };

  void unexpose(const Keys& keys);

  void serve() override;
  void clean_up() override;
  void on_message(const ControlMessage& message);
  void attach(const ControlMessage& request);
  void set_attached(bool is_attached);
  bool copy(const ControlMessage& request);
  void listen(uint32_t path);
  void register_blocks(const Blocks& blocks);
  std::vector<uint64_t> unwanted();
  void unregister(uint64_t block);
  void destroy();

  // The lock covers these.
  std::unordered_map<uint64_t, Buffer> exposed_;
  std::map<uint64_t, Wanted> wanted_;  // By number: the blocks that are to be registered.
  uint64_t last_exposure_ = 0;
  bool has_device_regions_ = false;
  bool is_attached_ = false;

  // Only the thread uses these.
  std::vector<Fd> port_claims_;
  Cann::Handle handle_ = nullptr;
  uint32_t path_ = 0;
  uint32_t physical_id_ = 0;
  std::map<uint64_t, Registration> registered_;
  std::optional<Time> detach_by_;
};

}  // namespace ranklink::ascend
