#pragma once

#include <array>

#include "transport/verbs/path.h"

namespace ranklink {

// Gets one channel its registrations, and makes a new one only where none will do.
class Registrar {
 public:
  enum class Use {
    kRegion,   // All channels that publish it share a key, which ends with the last of them.
    kMessage,  // The peer reads it. Its key is this channel's alone, and is cached.
    kSource,   // This and the next are the local side of a transfer, and are cached.
    kTarget,
  };
  // One buffer's registrations. Paths on one device share theirs.
  using ByPath = std::array<std::shared_ptr<Registration>, kMaxPaths>;

  Registrar();
  Registrar(const Registrar&) = delete;
  ~Registrar();

  // Throws if the buffer cannot be registered.
  std::shared_ptr<Registration> find(const Path& path, Buffer buffer, Use use,
                                     const ByPath& so_far) const;
  // For the local side of a transfer. Null unless the buffer is part of LongLivedMemory.
  static std::shared_ptr<Registration> long_lived(const Path& path, Buffer buffer);

  // Ends a message's keys now, even if another of the channel's messages has them too.
  static void revoke_message(ByPath registrations);
  // False if another channel keeps one of the region's keys alive.
  static bool revoke_region(ByPath registrations);

 private:
  const unsigned fork_depth_ = fork_depth();
};

}  // namespace ranklink
