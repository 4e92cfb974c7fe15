#include "core/parallel.h"

#include <omp.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

#include "core/portability.h"
#include "core/settings.h"

namespace turnout {
namespace {

// Linux's PF_FORKNOEXEC, among the flags that are the seventh field after the command's name.
bool was_forked_before_loading() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < 6; ++i) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

bool is_forked = was_forked_before_loading();
[[maybe_unused]] const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { is_forked = true; });

// OpenMP keeps a pool for each thread that starts parallel loops, whichever library's they are. The one
// thread that survives a fork would wait for its pool forever, whereas a new thread gets a new one.
bool may_have_lost_its_pool() { return is_forked && syscall(SYS_gettid) == getpid(); }

}  // namespace

int num_threads() {
  const int chosen = settings().num_threads;
  return chosen > 0 ? chosen : omp_get_max_threads();
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  grain = std::max<int64_t>(grain, 1);
  const int64_t runs = ceil_div(count, grain);
  const int threads = runs > 1 ? num_threads() : 1;
  std::atomic_flag failed;
  std::exception_ptr failure;
  const auto share_runs = [&] {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t run = 0; run < runs; ++run) {
      try {
        body(run * grain, std::min(count, (run + 1) * grain));
      } catch (...) {
        if (!failed.test_and_set()) failure = std::current_exception();
      }
    }
  };
  if (threads > 1 && may_have_lost_its_pool()) {
    std::thread(share_runs).join();
  } else {
    share_runs();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace turnout
