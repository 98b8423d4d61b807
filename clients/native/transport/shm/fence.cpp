#include "transport/shm/fence.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <string>

#include "base/process.h"

namespace ranklink {
namespace {

pthread_key_t running_copy;

}  // namespace

void interrupt_copies(pid_t process) {
  namespace fs = std::filesystem;
  std::error_code error;
  fs::directory_iterator thread("/proc/" + std::to_string(process) + "/task", error);
  for (; !error && thread != fs::directory_iterator(); thread.increment(error)) {
    syscall(SYS_tgkill, process, std::stoi(thread->path().filename()), kFenceSignal);
  }
}

pthread_key_t FencedCopy::key() {
  [[maybe_unused]] static const bool is_ready = [] {
    pthread_key_create(&running_copy, nullptr);
    struct sigaction action = {};
    sigaction(kFenceSignal, nullptr, &action);
    // A program that uses the signal itself keeps it.
    if (action.sa_handler != SIG_DFL) return true;
    action.sa_handler = on_signal;
    action.sa_flags = SA_RESTART | SA_NODEFER;
    return sigaction(kFenceSignal, &action, nullptr) == 0;
  }();
  return running_copy;
}

void FencedCopy::on_signal(int) {
  auto* copy = static_cast<FencedCopy*>(pthread_getspecific(running_copy));
  if (!copy || !copy->fenced_.load()) return;
  pthread_setspecific(running_copy, nullptr);
  siglongjmp(copy->escape_, 1);
}

}  // namespace ranklink
