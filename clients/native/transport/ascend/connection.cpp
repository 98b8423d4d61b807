#include "transport/ascend/connection.h"

#include <charconv>

namespace ranklink::ascend {

Connection::Connection(Paths& paths, uint32_t path, uint32_t peer_physical_id,
                       const EndpointDesc& local, const Blocks& blocks, EventFd& wakeup) {
  const Cann& cann = Cann::get();
  const Settings& settings = paths.settings;
  const EndpointDesc remote = paths.remote_endpoint(path, peer_physical_id);
  const auto& [host, port] = settings.peer_listener;
  const ClientDesc description{
      &local, &remote, host.c_str(), port, settings.traffic_class, settings.service_level};
  const Config config{};
  Cann::Handle client;
  cann.create_client(&description, &config, &client);
  client_.reset(client);

  for (const auto& [number, block] : blocks) {
    const Hold& hold = local_.try_emplace(number, block, wakeup).first->second;
    try {
      if (hold.register_with(cann.register_at_client, client)) continue;
    } catch (const Failure& failure) {
      paths.note_staging(failure.text);
    }
    local_.erase(number);
  }

  const auto milliseconds = static_cast<uint32_t>(1000 * settings.timeout);
  cann.connect(client, milliseconds);
  MemoryDesc* memory;
  char** tags;
  uint32_t count;
  cann.list_remote(client, &memory, &tags, &count, milliseconds);
  for (uint32_t index = 0; index < count; ++index) {
    // HIXL lists a region of its own too, whose tag is no number.
    const char* tag = tags[index];
    if (uint64_t number; std::from_chars(tag, tag + std::strlen(tag), number).ec == std::errc()) {
      remote_[number] = memory[index].address;
    }
  }
}

bool Connection::holds_freed_block() const {
  return std::ranges::any_of(
      local_, [](const auto& entry) { return entry.second.block().is_freed.load(); });
}

bool Connection::advance(Direction direction, std::span<const OpDesc> batch) {
  const Cann& cann = Cann::get();
  const Cann::Submit& submit = direction == Direction::kPut ? cann.put : cann.get_from_peer;
  if (!transfer_) {
    Cann::Handle started;
    const uint32_t status = submit.unchecked(client_.get(), batch.size(), batch.data(), &started);
    // Other channels have all of the device's streams for the moment.
    if (status == kExhausted) return false;
    check(submit.name, status);
    transfer_ = started;
  }
  TransferState state;
  cann.query(client_.get(), transfer_, &state);
  if (state == TransferState::kWaiting) return false;
  transfer_ = nullptr;
  if (state == TransferState::kDone) return true;
  throw Failure{Code::kUnavailable, std::string("a transfer of ") + submit.name + " has failed"};
}

}  // namespace ranklink::ascend
