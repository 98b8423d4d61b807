// What the server and the client of libcann_hixl.so share. Structs are read by byte offset.
#pragma once

#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common.h"

namespace stand_in {

template <class T>
T field(const void* record, size_t offset) {
  T value;
  std::memcpy(&value, static_cast<const char*>(record) + offset, sizeof value);
  return value;
}
void insist_zero(const void* record, size_t from, size_t to);

struct Nic {
  int32_t protocol;
  char address[48];

  bool operator==(const Nic&) const = default;
};
Nic read_endpoint(const void* endpoint);
// An endpoint of this process must be on the calling thread's device, or on its card's other die.
Status check_local(const void* endpoint);
// Empty unless the test has cut the NIC. Otherwise, whether its transfers wait for ever.
std::optional<bool> cut_of(const Nic& nic);

// Checks the configuration, and counts a user of the process's pool of streams.
Status join_pool(const void* config, int* listen_port);
void leave_pool();
bool take_stream();
void return_stream();

struct Range {
  int32_t type;
  uint64_t address;
  uint64_t size;
  char tag[64];
};
// Whether adjacent ranges cover all of the bytes.
bool covers(std::vector<Range> ranges, uint64_t address, uint64_t size);
// Where the simulated hardware finds the bytes, and how many of them lie together.
std::pair<char*, uint64_t> locate(uint64_t address, uint64_t size);

class Registry {
 public:
  ~Registry();
  Status add(const char* tag, const void* memory, void** handle);
  Status remove(void* handle);
  std::vector<Range> list() const;

 private:
  std::map<void*, Range> ranges_;
};

// A server or client, for the length of one call.
struct Object {
  virtual ~Object() = default;
  int calls = 0;
};
void* adopt(Object* object);
Object* begin_call(void* handle);
void end_call(Object* object);
void destroy(void* handle);

template <class T>
class Call {
 public:
  explicit Call(void* handle) : object_(dynamic_cast<T*>(begin_call(handle))) {
    insist(object_, "a server is used as a client, or the reverse");
  }
  ~Call() { end_call(object_); }
  T* operator->() const { return object_; }

 private:
  T* object_;
};

// The stand-in's wire: a request, any bytes that it brings, a Status, and any bytes of the answer.
struct Request {
  enum Kind { kHello, kList, kPut, kGet } kind;
  uint64_t address;
  uint64_t size;
  Nic wanted;
  int pid;
};
constexpr uint64_t kChunkBytes = 1 << 20;

// Makes a socket, and binds or connects it. -1 if that fails.
int open_socket(const std::string& host, uint32_t port, bool is_listener);
using Patience = std::function<bool()>;
bool write_all(int socket, const void* data, size_t size, const Patience& goes_on = {});
bool read_all(int socket, void* data, size_t size, const Patience& goes_on = {});

}  // namespace stand_in
