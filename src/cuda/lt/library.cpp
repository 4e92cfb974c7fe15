#include "cuda/lt/library.h"

#include <dlfcn.h>
#include <library_types.h>

#include <array>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/error.h"
#include "cuda/runtime.h"

namespace turnout::cuda::lt {
namespace {

// A handle holds no stream or workspace, so threads share one for each device, until the process ends.
Object current_handle() {
  static std::mutex mutex;
  static std::map<int, Object> handles;
  const int device = current_device().index;
  const std::scoped_lock lock(mutex);
  if (const auto found = handles.find(device); found != handles.end()) return found->second;
  Object handle = nullptr;
  check_status(library().Create(&handle), "creating a handle");
  return handles[device] = handle;
}

}  // namespace

// The one that the user names, or else the copy that a framework has loaded, or else the newest of those in
// NVIDIA's wheels beside ours and in the system.
void* Library::open() {
  if (const char* path = std::getenv("TURNOUT_CUBLASLT_LIBRARY"); path != nullptr && *path != '\0') {
    if (void* named = dlopen(path, RTLD_NOW | RTLD_LOCAL)) return named;
    fail(TURNOUT_UNSUPPORTED, "TURNOUT_CUBLASLT_LIBRARY must name a cuBLASLt that loads, got ", dlerror());
  }
  constexpr std::array kNames{"$ORIGIN/../../nvidia/cu13/lib/libcublasLt.so.13", "libcublasLt.so.13",
                              "$ORIGIN/../../nvidia/cublas/lib/libcublasLt.so.12", "libcublasLt.so.12"};
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : kNames) {
      if (void* found = dlopen(name, RTLD_NOW | RTLD_LOCAL | only_if_loaded)) return found;
    }
  }
  fail(TURNOUT_UNSUPPORTED, "cuBLASLt is needed, but neither ", kNames[1], " nor ", kNames[3],
       " loads. Run `pip install nvidia-cublas`, or add the library's folder to LD_LIBRARY_PATH");
}

void* Library::find(const char* name, bool required) const {
  void* function = dlsym(library_, name);
  if (function == nullptr && required)
    fail(TURNOUT_UNSUPPORTED, "cuBLASLt must be release 12 or later, got one without ", name);
  return function;
}

const Library& library() {
  static const Library loaded;
  return loaded;
}

void require_release(size_t least) {
  const size_t version = library().GetVersion();
  if (version >= least) return;
  fail(TURNOUT_UNSUPPORTED, "cuBLAS must be release ", least / 10000, ".", least / 100 % 100,
       " or later, got ", version / 10000, ".", version / 100 % 100,
       ". Run `pip install --upgrade nvidia-cublas`",
       // A framework's own release 12 would still be preferred.
       version < 130000 ? ", and" : ", or", " set TURNOUT_CUBLASLT_LIBRARY to a newer libcublasLt.so.13");
}

void check_status(Status status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const std::string message =
      std::string("cuBLASLt failed while ") + doing + ": " + library().GetStatusString(status);
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw OutOfMemory(message);
  fail(TURNOUT_DEVICE_ERROR, message);
}

int32_t type_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16: return CUDA_R_16BF;
    case DType::kFloat16: return CUDA_R_16F;
    case DType::kFloat8E4M3: return CUDA_R_8F_E4M3;
    case DType::kFloat8E5M2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
  }
}

int32_t sm_target() { return usable_sms() < current_device().sm_count ? usable_sms() : 0; }

Descriptor new_operation(bool transpose_a, bool transpose_b, bool tf32, int32_t sms) {
  const Library& lt = library();
  // Unlike its "fast" variants, CUBLAS_COMPUTE_32F never rounds float32 operands to TF32.
  Descriptor operation(lt.MatmulDescCreate, lt.MatmulDescDestroy, lt.MatmulDescSetAttribute,
                       tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, type_of(DType::kFloat32));
  operation.set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  operation.set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  operation.set<int32_t>(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, sms);
  return operation;
}

void set_mxfp8_scales(Descriptor& operation, const void* a_scales, const void* b_scales) {
  operation.set<int32_t>(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
  operation.set<int32_t>(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
  operation.set<const void*>(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, a_scales);
  operation.set<const void*>(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, b_scales);
}

Descriptor new_preference(uint64_t workspace_bytes) {
  const Library& lt = library();
  Descriptor preference(lt.MatmulPreferenceCreate, lt.MatmulPreferenceDestroy,
                        lt.MatmulPreferenceSetAttribute);
  preference.set<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // The other ways to split a sum round its parts to the type of the result.
  preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                           CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  return preference;
}

std::optional<Algorithm> Matmul::choose_algorithm(const Descriptor& preference) const {
  HeuristicResult result{};
  int found = 0;
  const Status status =
      library().MatmulAlgoGetHeuristic(current_handle(), operation.get(), a.get(), b.get(), c.get(), d.get(),
                                       preference.get(), 1, &result, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return std::nullopt;
  check_status(status, "choosing a kernel");
  return found > 0 && result.state == CUBLAS_STATUS_SUCCESS ? std::optional(result.algo) : std::nullopt;
}

bool Matmul::launch(void* stream, const Algorithm& algorithm, const Arguments& arguments, void* workspace,
                    uint64_t workspace_bytes) const {
  const Status status =
      library().Matmul(current_handle(), operation.get(), arguments.alpha, arguments.a, a.get(), arguments.b,
                       b.get(), arguments.beta, arguments.c, c.get(), arguments.d, d.get(), &algorithm,
                       workspace, workspace_bytes, stream);
  // The heuristic sees neither beta nor whether C is D, and the kernel that it chose may mind.
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  check_status(status, "multiplying");
  return true;
}

}  // namespace turnout::cuda::lt
