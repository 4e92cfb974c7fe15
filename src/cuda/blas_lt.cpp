#include "cuda/blas_lt.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <type_traits>

#include "core/error.h"
#include "cuda/check.h"
#include "cuda/device.h"

namespace turnout::cuda {
namespace {

constexpr size_t kMaxRemembered = 4096;

// The copy that a framework has loaded, or else the system's, or else that of NVIDIA's wheels beside ours.
void* open_library() {
  constexpr std::array kNames{"libcublasLt.so.13", "libcublasLt.so.12",
                              "$ORIGIN/../../nvidia/cu13/lib/libcublasLt.so.13",
                              "$ORIGIN/../../nvidia/cublas/lib/libcublasLt.so.12"};
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : kNames) {
      if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL | only_if_loaded)) return library;
    }
  }
  fail(TURNOUT_UNSUPPORTED, "the GPU backend needs cuBLASLt, and can load neither ", kNames[0], " nor ",
       kNames[1], ": install the CUDA toolkit or nvidia-cublas, or add its folder to LD_LIBRARY_PATH");
}

class Library {
  void* library_ = open_library();

  template <typename Function>
  Function* find(const char* name) const {
    void* function = dlsym(library_, name);
    if (function == nullptr)
      fail(TURNOUT_UNSUPPORTED, "cuBLASLt must be release 12 or later, got one without ", name);
    return reinterpret_cast<Function*>(function);
  }

 public:
#define TURNOUT_FIND(name) \
  decltype(cublasLt##name)* const name = find<decltype(cublasLt##name)>("cublasLt" #name)
  TURNOUT_FIND(Create);
  TURNOUT_FIND(GetStatusString);
  TURNOUT_FIND(GetVersion);
  TURNOUT_FIND(Matmul);
  TURNOUT_FIND(MatmulAlgoGetHeuristic);
  TURNOUT_FIND(MatmulDescCreate);
  TURNOUT_FIND(MatmulDescDestroy);
  TURNOUT_FIND(MatmulDescSetAttribute);
  TURNOUT_FIND(MatmulPreferenceCreate);
  TURNOUT_FIND(MatmulPreferenceDestroy);
  TURNOUT_FIND(MatmulPreferenceSetAttribute);
  TURNOUT_FIND(MatrixLayoutCreate);
  TURNOUT_FIND(MatrixLayoutDestroy);
  TURNOUT_FIND(MatrixLayoutSetAttribute);
#undef TURNOUT_FIND
};

const Library& lt() {
  static const Library library;
  return library;
}

void check_blas(cublasStatus_t status, const char* doing) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail(TURNOUT_DEVICE_ERROR, "cuBLASLt failed while ", doing, ": ", lt().GetStatusString(status));
}

// Lets this thread make a handle and load kernels while a graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(cudaThreadExchangeStreamCaptureMode(&mode_), "setting the capture mode"); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// A handle holds no stream or workspace, so threads share one for each device, until the process ends.
cublasLtHandle_t handle_of(int device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::scoped_lock lock(mutex);
  if (const auto found = handles.find(device); found != handles.end()) return found->second;
  cublasLtHandle_t handle = nullptr;
  check_blas(lt().Create(&handle), "creating a handle");
  return handles[device] = handle;
}

// Owns a descriptor from the moment that it exists.
template <typename Handle, typename Attribute>
class Descriptor {
 public:
  using Setter = cublasStatus_t(Handle, Attribute, const void*, size_t);

  template <typename Create, typename... Arguments>
  Descriptor(Create* create, cublasStatus_t (*destroy)(Handle), Setter* setter, Arguments... arguments)
      : handle_(nullptr, destroy), setter_(setter) {
    Handle created = nullptr;
    check_blas(create(&created, arguments...), "creating a descriptor");
    handle_.reset(created);
  }

  Handle get() const { return handle_.get(); }

  // T is the type that cublasLt.h gives the attribute.
  template <typename T>
  void set(Attribute attribute, std::type_identity_t<T> value) {
    check_blas(setter_(get(), attribute, static_cast<const void*>(&value), sizeof(T)),
               "setting an attribute");
  }

 private:
  std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)> handle_;
  Setter* setter_;
};

using Layout = Descriptor<cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t>;
using Operation = Descriptor<cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t>;
using Preference = Descriptor<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t>;

cudaDataType type_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16: return CUDA_R_16BF;
    case DType::kFloat16: return CUDA_R_16F;
    case DType::kFloat8E4M3: return CUDA_R_8F_E4M3;
    case DType::kFloat8E5M2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
  }
}

Layout describe(const BlasMatrix& matrix, int32_t batches) {
  Layout layout(lt().MatrixLayoutCreate, lt().MatrixLayoutDestroy, lt().MatrixLayoutSetAttribute,
                type_of(matrix.dtype), matrix.rows, matrix.cols, matrix.ld);
  layout.set<int32_t>(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches);
  layout.set<int64_t>(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.stride);
  return layout;
}

void set_block_scales(Operation& operation, const BlasProduct& product) {
  const size_t version = lt().GetVersion();
  if (version < 120800) fail(TURNOUT_UNSUPPORTED, "native_mxfp8 needs cuBLASLt 12.8 or later, got ", version);
  operation.set<int32_t>(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
  operation.set<int32_t>(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
  operation.set<const void*>(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product.a.scales);
  operation.set<const void*>(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, product.b.scales);
  // These releases' own cache of heuristics would confuse the product with one that has no block scales.
  if (version <= 120803) operation.set<int64_t>(CUBLASLT_MATMUL_DESC_ALPHA_VECTOR_BATCH_STRIDE, 1);
}

// The SMs to plan for, or 0 for all.
int32_t sm_target() { return usable_sms() < current_device().sm_count ? usable_sms() : 0; }

Operation describe(const BlasProduct& product, const std::optional<BlasMatrix>& bias) {
  // Unlike its "fast" variants, CUBLAS_COMPUTE_32F never rounds float32 operands to TF32.
  Operation operation(lt().MatmulDescCreate, lt().MatmulDescDestroy, lt().MatmulDescSetAttribute,
                      product.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F);
  operation.set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, product.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  operation.set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, product.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  operation.set<int32_t>(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, sm_target());
  if (product.a.scales != nullptr) set_block_scales(operation, product);
  if (bias) {
    operation.set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    operation.set<const void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias->data);
    operation.set<int64_t>(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, bias->stride);
    operation.set<int32_t>(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(bias->dtype));
  }
  return operation;
}

// One call of cublasLtMatmul.
class Matmul {
 public:
  Matmul(const BlasProduct& product, const std::optional<BlasMatrix>& bias, uint64_t workspace_bytes)
      : product_(product),
        bias_stride_(bias ? bias->stride : -1),
        workspace_bytes_(workspace_bytes),
        handle_(handle_of(current_device().index)),
        operation_(describe(product, bias)),
        a_(describe(product.a, product.batches)),
        b_(describe(product.b, product.batches)),
        c_(describe(product.c, product.batches)),
        d_(describe(product.d, product.batches)) {}

  bool run(void* stream, void* workspace) const {
    const Algorithm algorithm = remembered_algorithm();
    if (!algorithm) return false;
    const cublasStatus_t status =
        lt().Matmul(handle_, operation_.get(), &product_.alpha, product_.a.data, a_.get(), product_.b.data,
                    b_.get(), &product_.beta, product_.c.data, c_.get(), product_.d.data, d_.get(),
                    &*algorithm, workspace, workspace_bytes_, static_cast<cudaStream_t>(stream));
    // The heuristic sees neither beta nor whether C is D, and the kernel that it chose may mind.
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    check_blas(status, "multiplying");
    return true;
  }

 private:
  using Algorithm = std::optional<cublasLtMatmulAlgo_t>;
  // All that the heuristic is told.
  using Key = std::array<std::array<int64_t, 8>, 5>;

  Key key() const {
    const auto of = [](const BlasMatrix& matrix) -> Key::value_type {
      return {static_cast<int64_t>(matrix.dtype),
              matrix.rows,
              matrix.cols,
              matrix.ld,
              matrix.stride,
              matrix.alignment()};
    };
    return {of(product_.a), of(product_.b), of(product_.c), of(product_.d),
            Key::value_type{current_device().index, sm_target(), product_.batches,
                            product_.transpose_a ? 1 : 0, product_.transpose_b ? 1 : 0, bias_stride_,
                            static_cast<int64_t>(workspace_bytes_), product_.tf32 ? 1 : 0}};
  }

  Algorithm remembered_algorithm() const {
    thread_local std::map<Key, Algorithm> known;
    const Key wanted = key();
    if (const auto found = known.find(wanted); found != known.end()) return found->second;
    if (known.size() >= kMaxRemembered) known.clear();
    return known.emplace(wanted, choose_algorithm()).first->second;
  }

  Algorithm choose_algorithm() const {
    Preference preference(lt().MatmulPreferenceCreate, lt().MatmulPreferenceDestroy,
                          lt().MatmulPreferenceSetAttribute);
    preference.set<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes_);
    // The other ways to split a sum round its parts to the type of the result.
    preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                             CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, product_.a.alignment());
    preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, product_.b.alignment());
    preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, product_.c.alignment());
    preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, product_.d.alignment());
    cublasLtMatmulHeuristicResult_t result{};
    int found = 0;
    const cublasStatus_t status =
        lt().MatmulAlgoGetHeuristic(handle_, operation_.get(), a_.get(), b_.get(), c_.get(), d_.get(),
                                    preference.get(), 1, &result, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return std::nullopt;
    check_blas(status, "choosing a kernel");
    return found > 0 && result.state == CUBLAS_STATUS_SUCCESS ? Algorithm(result.algo) : std::nullopt;
  }

  BlasProduct product_;
  int64_t bias_stride_;
  uint64_t workspace_bytes_;
  cublasLtHandle_t handle_;
  Operation operation_;
  Layout a_;
  Layout b_;
  Layout c_;
  Layout d_;
};

// Whether C is one column for each batch, which the 16-bit tensor-core kernels add in their epilogue for
// free.
bool adds_bias(const BlasProduct& product) {
  const auto is_aligned = [](const BlasMatrix& matrix) { return matrix.alignment() == kBlasAlignment; };
  return product.c.ld == 0 && product.beta == 1 && size_of(product.d.dtype) == 2 && product.d.cols > 1 &&
         std::ranges::all_of(std::array{product.a, product.b, product.c, product.d}, is_aligned);
}

}  // namespace

bool blas_multiply(void* stream, const BlasProduct& product, void* workspace, uint64_t workspace_bytes) {
  // cuBLAS promises no more than 32 bits for a leading dimension.
  if (std::max({product.a.ld, product.b.ld, product.c.ld, product.d.ld}) > INT32_MAX) return false;
  const RelaxedCapture relaxed;
  if (adds_bias(product)) {
    BlasProduct plain = product;
    plain.c = product.d;
    plain.beta = 0;
    if (Matmul(plain, product.c, workspace_bytes).run(stream, workspace)) return true;
  }
  return Matmul(product, std::nullopt, workspace_bytes).run(stream, workspace);
}

}  // namespace turnout::cuda
