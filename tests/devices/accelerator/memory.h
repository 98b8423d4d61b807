// Simulated device memory, shared by the simulated accelerator and by stand-ins for its NICs.
//
// Host code that touches a device address crashes, and a system call on one fails with EFAULT.
// The bytes are at an alias, which only the simulated hardware uses. Every call is thread-safe.
#pragma once

#include <cstddef>

extern "C" {

struct SimBlock {
  void* address;
  size_t size;
  int device;
};

// Returns null if the host has no memory for it. The block is aligned to a page.
void* sim_allocate(size_t size, int device);

// Gives host memory a device address too, as a block that is never freed.
void* sim_adopt(void* host, size_t size, int device);

// Aborts unless the address starts a block that is not registered.
void sim_free(void* address);

// Returns null unless one block holds the whole range.
void* sim_alias(const void* address, size_t size);

// Returns false if no block holds the address.
bool sim_find(const void* address, SimBlock* block);

// These count, and return false if no block holds the address or there is nothing to undo.
bool sim_register(const void* address);
bool sim_unregister(const void* address);

// A range is unfinished while a queued kernel has yet to write it. Hardware that touches one has
// missed a wait for that kernel's stream.
void sim_begin_writing(const void* address, size_t size);
void sim_end_writing(const void* address, size_t size);
bool sim_is_unfinished(const void* address, size_t size);
}
