// For libFuzzer. Its first argument is the corpus, which gets a sound stream to start from.
#include "fuzz_frames.h"

#include <fstream>

extern "C" int LLVMFuzzerInitialize(int*, char*** arguments) {
  std::ofstream(std::string((*arguments)[1]) + "/sample") << ranklink::test::sample_stream();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  ranklink::test::read_stream({data, size});
  return 0;
}
