// Threads do not survive a fork, and calls in the child must not wait for them.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <vector>

#include "core/parallel.h"
#include "core/settings.h"
#include "gemm/cpu/blas.h"

namespace turnout {
namespace {

constexpr int64_t kSide = 64;
constexpr unsigned kPatienceSeconds = 60;

// Of two squares of ones, by OpenBLAS.
bool multiplies(std::vector<float>& ones, std::vector<float>& result) {
  const Matrix a = Matrix::packed(ones.data(), DType::kFloat32, kSide, kSide);
  gemm::cpu::blas_multiply(a, a, Matrix::packed(result.data(), DType::kFloat32, kSide, kSide), false);
  return result.back() == kSide;
}

bool multiplies_in_parallel() {
  std::atomic<int> right = 0;
  parallel_for(4, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    std::vector<float> ones(kSide * kSide, 1.0F);
    std::vector<float> result(ones.size());
    right += multiplies(ones, result) ? 1 : 0;
  });
  return right == 4;
}

bool works_in_a_child() {
  const pid_t child = fork();
  if (child == 0) {
    alarm(kPatienceSeconds);
    _exit(multiplies_in_parallel() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Fork, AChildComputesWhileItsParentIsInsideOpenBlas) {
  const int threads = settings().num_threads.exchange(2);
  EXPECT_TRUE(multiplies_in_parallel());
  std::atomic<int> products = 0;
  // It allocates nothing once it has begun, since AddressSanitizer's locks do not survive a fork.
  std::jthread busy([&](const std::stop_token& stop) {
    std::vector<float> ones(kSide * kSide, 1.0F);
    std::vector<float> result(ones.size());
    while (!stop.stop_requested()) products += multiplies(ones, result) ? 1 : 0;
  });
  while (products == 0) std::this_thread::yield();
  EXPECT_TRUE(works_in_a_child());
  busy.request_stop();
  settings().num_threads = threads;
}

}  // namespace
}  // namespace turnout
