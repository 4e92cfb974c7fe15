#include "gemm/cpu/blas.h"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>

#include <filesystem>
#include <memory>
#include <semaphore>
#include <shared_mutex>
#include <string>
#include <string_view>

#include "core/error.h"
#include "core/sanitizer.h"

namespace turnout::gemm::cpu {
namespace {

// CBLAS's enum values.
constexpr int kRowMajor = 101;
constexpr int kAsStored = 111;
constexpr int kTransposed = 112;

// OpenBLAS has a fixed number of work buffers; its usual builds serve this many callers at once.
constexpr int kMaxCallers = 64;

constexpr std::string_view kPrefix = TURNOUT_OPENBLAS_PREFIX;

// Found while the library loads, since the path that it was loaded by may be relative.
const std::filesystem::path kOwnFolder = []() noexcept {
  Dl_info info{};
  std::error_code ignored;
  if (dladdr(&kMaxCallers, &info) == 0) return std::filesystem::path();
  const std::filesystem::path binary = std::filesystem::canonical(info.dli_fname, ignored);
  return binary.parent_path();
}();

// Shared by the threads that are inside OpenBLAS. A fork waits for them, or the child would inherit their
// buffers and locks as taken.
std::shared_mutex callers;

// Opened on first use, because OpenBLAS starts threads as it loads and GPU users have no need of them.
class OpenBlas {
 public:
  OpenBlas() {
    const std::filesystem::path path = kOwnFolder / TURNOUT_OPENBLAS_FILE;
    // Without a prefix, its symbols have to be kept from those of another OpenBLAS in the process.
    // AddressSanitizer refuses that.
    void* library =
        dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | (kPrefix.empty() && !kSanitized ? RTLD_DEEPBIND : 0));
    if (library == nullptr) fail(TURNOUT_UNSUPPORTED, "the CPU backend cannot load OpenBLAS: ", dlerror());
    find(library, "cblas_sgemm", sgemm);
    find(library, "openblas_set_num_threads", set_num_threads);
    find(library, "openblas_get_num_threads", get_num_threads);
    // The child's thread has a new id, under which it cannot unlock.
    pthread_atfork([] { callers.lock(); }, [] { callers.unlock(); }, [] { std::construct_at(&callers); });
  }

  void (*sgemm)(int order, int a_order, int b_order, int rows, int cols, int depth, float alpha,
                const void* a, int a_stride, const void* b, int b_stride, float beta, void* c,
                int c_stride) = nullptr;
  void (*set_num_threads)(int threads) = nullptr;
  int (*get_num_threads)() = nullptr;
  std::counting_semaphore<kMaxCallers> free_buffers{kMaxCallers};

 private:
  template <typename Function>
  static void find(void* library, const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(library, (std::string(kPrefix) + name).c_str()));
    if (function == nullptr) fail(TURNOUT_UNSUPPORTED, TURNOUT_OPENBLAS_FILE " lacks ", kPrefix, name);
  }
};

bool is_row_major(const Matrix& matrix) {
  return matrix.col_stride == 1 && matrix.row_stride >= matrix.cols && matrix.row_stride <= INT32_MAX;
}

int order_of(const Matrix& matrix) { return is_row_major(matrix) ? kAsStored : kTransposed; }

int leading_stride(const Matrix& matrix) {
  return static_cast<int>(is_row_major(matrix) ? matrix.row_stride : matrix.col_stride);
}

}  // namespace

bool blas_can_write(const Matrix& matrix) { return matrix.dtype == DType::kFloat32 && is_row_major(matrix); }

bool blas_can_read(const Matrix& matrix) {
  return blas_can_write(matrix) || blas_can_write(matrix.transposed());
}

void blas_multiply(const Matrix& a, const Matrix& b, const Matrix& c, bool accumulate) {
  static OpenBlas blas;
  const std::shared_lock inside(callers);
  // An OpenMP build of OpenBLAS follows this thread's OpenMP setting instead of its own.
  const int openmp_threads = omp_get_max_threads();
  omp_set_num_threads(1);
  // Checked each time: tools such as threadpoolctl set the count of every OpenBLAS that they find.
  if (blas.get_num_threads() != 1) blas.set_num_threads(1);
  blas.free_buffers.acquire();
  blas.sgemm(kRowMajor, order_of(a), order_of(b), static_cast<int>(c.rows), static_cast<int>(c.cols),
             static_cast<int>(a.cols), 1.0F, a.data, leading_stride(a), b.data, leading_stride(b),
             accumulate ? 1.0F : 0.0F, c.data, leading_stride(c));
  blas.free_buffers.release();
  omp_set_num_threads(openmp_threads);
}

}  // namespace turnout::gemm::cpu
