// libtorch_npu.so. Preloaded, it makes the simulated allocator free as torch_npu's does.
#include "common.h"

extern "C" {
stand_in::Status aclrtFree(void* address);

void sim_free(void* address) { stand_in::insist(aclrtFree(address) == 0, "aclrtFree has failed"); }
}
