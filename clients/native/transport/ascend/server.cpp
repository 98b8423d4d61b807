#include "transport/ascend/server.h"

namespace ranklink::ascend {
namespace {

// A peer that has not detached by then is frozen or out of reach, and the server is destroyed
// under it.
constexpr Duration kDetachPatience = 2s;
constexpr uint32_t kBacklog = 16;

}  // namespace

struct Server::Exposure final : RemoteAccess::Exposure {
  ~Exposure() override { server->unexpose(own); }

  std::shared_ptr<Server> server;
  Keys own;
};

std::unique_ptr<RemoteAccess::Exposure> Server::expose(Buffer buffer, RemoteAccess::Use use) {
  const bool is_host = buffer.location == Location::kHost;
  const bool is_usable = buffer.size > 0 && !paths_->are_lost();
  const BlockPtr block = is_usable && !is_host ? paths_->block_of(buffer) : nullptr;
  std::lock_guard lock(mutex_);
  if (!(is_host ? is_usable && paths_->has_device() : bool(block)) || !ensure_thread()) {
    return std::make_unique<RemoteAccess::Exposure>();
  }
  const Keys keys{.exposure = ++last_exposure_,
                  .block = block ? block->number : kStagingBlock,
                  .address = block ? buffer.address() : 0,
                  .size = buffer.size,
                  .is_message = use != RemoteAccess::Use::kRegion,
                  .is_device_data = block || use == RemoteAccess::Use::kDeviceMessage};
  exposed_.emplace(keys.exposure, buffer);
  if (block) {
    ++wanted_.try_emplace(block->number, block).first->second.exposures;
    has_device_regions_ |= !keys.is_message;
  }
  auto exposure = std::make_unique<Exposure>();
  exposure->server = std::static_pointer_cast<Server>(shared_from_this());
  exposure->own = keys;
  exposure->keys.assign(reinterpret_cast<const char*>(&keys), sizeof keys);
  return exposure;
}

// A message's block stays registered, for the next step of a training loop. A region's does not.
void Server::unexpose(const Keys& keys) {
  std::lock_guard lock(mutex_);
  exposed_.erase(keys.exposure);
  const auto wanted = wanted_.find(keys.block);
  if (wanted == wanted_.end() || --wanted->second.exposures > 0 || keys.is_message) return;
  wanted_.erase(wanted);
  wakeup_.signal();
}

void Server::stop() {
  std::unique_lock lock(mutex_);
  request_stop();
  changed_.wait(lock, [&] { return !is_attached_ || !has_device_regions_; });
}

void Server::serve() {
  while (true) {
    while (const auto message = control_.receive()) on_message(*message);
    if (!control_.is_open()) return;
    const bool is_stopping = is_stopping_;
    const auto blocks = unwanted();
    if (detach_by_ && Clock::now() >= *detach_by_) {
      destroy();
      set_attached(false);
    } else if (is_attached_ && !detach_by_ && (is_stopping || !blocks.empty())) {
      control_.send({{Kind::kDetach}});
      detach_by_ = Clock::now() + kDetachPatience;
    }
    if (!is_attached_) {
      if (is_stopping) return;
      for (const uint64_t block : blocks) unregister(block);
    }
    control_.wait(wakeup_, detach_by_ ? std::optional(*detach_by_ - Clock::now()) : std::nullopt);
  }
}

void Server::clean_up() {
  destroy();
  set_attached(false);
  port_claims_.clear();
}

void Server::on_message(const ControlMessage& message) {
  switch (message.header.kind) {
    case Kind::kAttach:
      return attach(message);
    case Kind::kDetached:
      return set_attached(false);
    case Kind::kFetch:
    case Kind::kStore:
      return control_.send({{.kind = Kind::kCopied, .value = copy(message)}});
    default:
      return control_.close();
  }
}

void Server::set_attached(bool is_attached) {
  std::lock_guard lock(mutex_);
  is_attached_ = is_attached;
  detach_by_.reset();
  changed_.notify_all();
}

void Server::attach(const ControlMessage& request) {
  set_attached(false);
  paths_->move_to(request.header.path, request.payload);
  // The peer repeats what a lost path did not finish, so nothing may arrive on that path later.
  if (path_ != paths_->current()) destroy();
  for (const uint64_t block : unwanted()) unregister(block);

  std::unique_lock lock(mutex_);
  if (is_stopping_) return control_.close();
  is_attached_ = true;
  const uint64_t last_exposure = last_exposure_;
  Blocks blocks;
  for (const auto& [number, wanted] : wanted_) blocks.emplace(number, wanted.block);
  lock.unlock();

  while (!handle_ && (path_ = paths_->current()) < paths_->count()) {
    try {
      listen(path_);
    } catch (const Failure& failure) {
      destroy();
      paths_->move_to(path_ + 1, failure.text);
    }
  }
  if (handle_) {
    blocks.emplace(kStagingBlock, staging_);
    register_blocks(blocks);
  } else {
    set_attached(false);
  }
  control_.send(
      {{Kind::kAttached, 0, path_, physical_id_, last_exposure}, paths_->reason_for_move()});
}

void Server::listen(uint32_t path) {
  const Cann& cann = Cann::get();
  const EndpointDesc endpoint = paths_->enter(path);
  physical_id_ = endpoint.physical_id;
  if (!staging_) staging_ = make_staging_block();
  const auto& [host, port] = paths_->settings.listener;
  const std::string json =
      "{\"comm_resource_config.listen_port\":" + std::to_string(paths_->settings.paths[path].port) +
      "}";
  const ServerDesc description{&endpoint, host.c_str(), port, 1};
  const Config config{json.c_str()};
  Cann::Handle made;
  cann.create_server(&description, &config, &made);
  cann.listen(handle_ = made, kBacklog);
}

void Server::register_blocks(const Blocks& blocks) {
  for (const auto& [number, block] : blocks) {
    const auto [entry, is_new] = registered_.try_emplace(number, block, wakeup_);
    if (!is_new) continue;
    auto& [hold, handle] = entry->second;
    try {
      handle = hold.register_with(Cann::get().register_at_server, handle_);
    } catch (const Failure& failure) {
      paths_->note_staging(failure.text);
    }
    if (!handle) registered_.erase(entry);
  }
}

std::vector<uint64_t> Server::unwanted() {
  std::lock_guard lock(mutex_);
  std::erase_if(wanted_, [](const auto& entry) { return entry.second.block->is_freed.load(); });
  std::vector<uint64_t> blocks;
  for (const auto& [number, registration] : registered_) {
    if (number != kStagingBlock && !wanted_.contains(number)) blocks.push_back(number);
  }
  return blocks;
}

void Server::unregister(uint64_t block) {
  const auto entry = registered_.find(block);
  if (entry == registered_.end()) return;
  if (Cann::get().unregister_at_server.unchecked(handle_, entry->second.handle) != 0) {
    return destroy();
  }
  registered_.erase(entry);
}

// This ends the server's connections and registrations too.
void Server::destroy() {
  if (handle_) Cann::get().destroy_server.unchecked(std::exchange(handle_, nullptr));
  registered_.clear();
}

// False if some piece is no longer exposed. An empty piece asks only that.
bool Server::copy(const ControlMessage& request) {
  std::vector<Piece> pieces(request.payload.size() / sizeof(Piece));
  request.payload.copy(reinterpret_cast<char*>(pieces.data()), pieces.size() * sizeof(Piece));
  uint64_t used = 0;
  for (const auto& [exposure, offset, size] : pieces) {
    std::lock_guard lock(mutex_);
    const auto found = exposed_.find(exposure);
    if (found == exposed_.end()) return false;
    if (size == 0) continue;
    const Buffer& buffer = found->second;
    if (!staging_ || buffer.location != Location::kHost || !fits(offset, size, buffer.size) ||
        !fits(used, size, kStagingBytes)) {
      return false;
    }
    const Buffer own = buffer.slice(offset, size), staged = staging_->buffer.slice(used, size);
    request.header.kind == Kind::kStore ? copy_bytes(own, staged) : copy_bytes(staged, own);
    used += size;
  }
  return true;
}

}  // namespace ranklink::ascend
