// Stands in for cuBLASLt 13.4 on a Blackwell card, so that any GPU can test our use of it. It has the grouped
// product and the strided MXFP8 one, refuses what the documentation does, and is slow. Shapes that lie on the
// device are checked there: a product that breaks a rule says so and writes nothing.
//
// STAND_IN_FAULT gives it a defect: "old", "no_kernel", "no_memory", "empty_groups" or "last_row".
#include <cuda_runtime.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>

#include "cuda/lt/abi.h"
#include "stand_in/dense_product.h"

namespace turnout::stand_in {
namespace {

using namespace cuda::lt;

bool has_fault(std::string_view name) {
  const char* fault = std::getenv("STAND_IN_FAULT");
  return fault != nullptr && fault == name;
}

struct Attributes {
  std::map<int32_t, int64_t> values;

  int64_t operator[](Constant attribute) const {
    return values.contains(attribute) ? values.at(attribute) : 0;
  }

  // `sizes` has the bytes of each attribute that this kind of descriptor takes.
  Status set(const std::map<int32_t, size_t>& sizes, int32_t attribute, const void* value, size_t bytes) {
    if (!sizes.contains(attribute) || sizes.at(attribute) != bytes) return CUBLAS_STATUS_INVALID_VALUE;
    std::memcpy(&(values[attribute] = 0), value, bytes);
    return CUBLAS_STATUS_SUCCESS;
  }
};

// The matrices of all groups or batches.
struct Matrices {
  Dense first;
  int64_t stride = 0;
  int32_t count = 1;
  const int32_t* rows = nullptr;  // of groups, whose `first` holds arrays of pointers
  const int32_t* cols = nullptr;
  const int32_t* ld = nullptr;

  __device__ Dense at(int index) const {
    if (rows != nullptr) {
      const auto* scales = reinterpret_cast<const uint8_t* const*>(first.scales);
      return {first.dtype, static_cast<void**>(first.data)[index],     rows[index], cols[index],
              ld[index],   scales != nullptr ? scales[index] : nullptr};
    }
    Dense matrix = first;
    matrix.data = static_cast<char*>(first.data) + index * stride * size_of(first.dtype);
    if (first.scales != nullptr)
      matrix.scales += index * ceil_div<int64_t>(first.rows, 128) * ceil_div<int64_t>(first.cols, 128) * 512;
    return matrix;
  }
};

struct Layout : Attributes {
  Matrices matrices;

  Matrices with(const void* data, int64_t scales = 0) const {
    Matrices placed = matrices;
    placed.first.data = const_cast<void*>(data);
    placed.first.scales = reinterpret_cast<const uint8_t*>(scales);
    if (placed.rows != nullptr) return placed;
    placed.count = (*this)[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT];
    placed.stride = (*this)[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET];
    return placed;
  }
};

struct Products {
  Matrices a, b, c, d;
  bool transpose_a, transpose_b;
  float alpha, beta;
  const float* const* alphas;
  const float* const* betas;
  bool skips_empty_groups, skips_last_row;
};

__global__ void multiply(Products all) {
  for (int index = 0; index < all.d.count; ++index) {
    const bool grouped = all.d.rows != nullptr;
    const DenseProduct product{all.a.at(index),
                               all.b.at(index),
                               all.c.at(index),
                               all.d.at(index),
                               all.transpose_a,
                               all.transpose_b,
                               grouped ? *all.alphas[index] : all.alpha,
                               grouped ? *all.betas[index] : all.beta};
    const int64_t thread = blockIdx.x * blockDim.x + threadIdx.x;
    if (const char* rule = product.broken_rule()) {
      if (thread == 0) printf("cuBLASLt's stand-in: in product %d, %s\n", index, rule);
      continue;
    }
    if (all.skips_empty_groups && product.depth() == 0) continue;
    const int64_t elements = product.d.rows * (product.d.cols - (all.skips_last_row ? 1 : 0));
    for (int64_t element = thread; element < elements; element += gridDim.x * blockDim.x)
      product.compute(element);
  }
}

Status create_layout(Object* layout, int32_t type, Matrices matrices) {
  static const std::map<int32_t, DType> kTypes{{CUDA_R_32F, DType::kFloat32},
                                               {CUDA_R_16BF, DType::kBFloat16},
                                               {CUDA_R_16F, DType::kFloat16},
                                               {CUDA_R_8F_E4M3, DType::kFloat8E4M3},
                                               {CUDA_R_8F_E5M2, DType::kFloat8E5M2}};
  if (!kTypes.contains(type)) return CUBLAS_STATUS_INVALID_VALUE;
  matrices.first.dtype = kTypes.at(type);
  *layout = new Layout{{}, matrices};
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
T& as(Object object) {
  return *static_cast<T*>(object);
}

template <typename T>
Status destroy(Object object) {
  delete static_cast<T*>(object);
  return CUBLAS_STATUS_SUCCESS;
}

std::atomic<int64_t> grouped_calls[2];  // without and with block scales

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// For tests, which have to know that the library was reached.
int64_t stand_in_grouped_calls(int in_mxfp8) { return grouped_calls[in_mxfp8]; }

size_t cublasLtGetVersion() { return has_fault("old") ? 130200 : 130400; }

const char* cublasLtGetStatusString(Status) { return "the stand-in refuses these arguments"; }

Status cublasLtCreate(Object* handle) {
  *handle = grouped_calls;
  return CUBLAS_STATUS_SUCCESS;
}

Status cublasLtMatrixLayoutCreate(Object* layout, int32_t type, uint64_t rows, uint64_t cols, int64_t ld) {
  return create_layout(layout, type,
                       {{{}, nullptr, static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld}});
}

Status cublasLtGroupedMatrixLayoutCreate(Object* layout, int32_t type, int groups, const int32_t* rows,
                                         const int32_t* cols, const int32_t* ld) {
  if (groups < 1 || rows == nullptr || cols == nullptr || ld == nullptr) return CUBLAS_STATUS_INVALID_VALUE;
  return create_layout(layout, type, {{}, 0, groups, rows, cols, ld});
}

Status cublasLtMatmulDescCreate(Object* operation, int32_t /*compute_type*/, int32_t scale_type) {
  if (scale_type != CUDA_R_32F) return CUBLAS_STATUS_INVALID_VALUE;
  *operation = new Attributes;
  return CUBLAS_STATUS_SUCCESS;
}

Status cublasLtMatmulPreferenceCreate(Object* preference) {
  *preference = new Attributes;
  return CUBLAS_STATUS_SUCCESS;
}

Status cublasLtMatrixLayoutDestroy(Object layout) { return destroy<Layout>(layout); }
Status cublasLtMatmulDescDestroy(Object operation) { return destroy<Attributes>(operation); }
Status cublasLtMatmulPreferenceDestroy(Object preference) { return destroy<Attributes>(preference); }

Status cublasLtMatrixLayoutSetAttribute(Object layout, int32_t attribute, const void* value, size_t bytes) {
  return as<Layout>(layout).set(
      {{CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 4}, {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 8}}, attribute,
      value, bytes);
}

Status cublasLtMatmulDescSetAttribute(Object operation, int32_t attribute, const void* value, size_t bytes) {
  static const std::map<int32_t, size_t> kSizes{{CUBLASLT_MATMUL_DESC_POINTER_MODE, 4},
                                                {CUBLASLT_MATMUL_DESC_TRANSA, 4},
                                                {CUBLASLT_MATMUL_DESC_TRANSB, 4},
                                                {CUBLASLT_MATMUL_DESC_EPILOGUE, 4},
                                                {CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8},
                                                {CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, 8},
                                                {CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, 4},
                                                {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, 8},
                                                {CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, 8},
                                                {CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, 4},
                                                {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, 4},
                                                {CUBLASLT_MATMUL_DESC_B_SCALE_MODE, 4},
                                                {CUBLASLT_MATMUL_DESC_ALPHA_BATCH_STRIDE, 8},
                                                {CUBLASLT_MATMUL_DESC_BETA_BATCH_STRIDE, 8}};
  return as<Attributes>(operation).set(kSizes, attribute, value, bytes);
}

Status cublasLtMatmulPreferenceSetAttribute(Object preference, int32_t attribute, const void* value,
                                            size_t bytes) {
  static const std::map<int32_t, size_t> kSizes{{CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 8},
                                                {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 4},
                                                {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 4},
                                                {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 4},
                                                {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 4},
                                                {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 4},
                                                {CUBLASLT_MATMUL_PREF_GROUPED_AVERAGE_REDUCTION_DIM, 8},
                                                {CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_ROWS, 8},
                                                {CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_COLS, 8}};
  return as<Attributes>(preference).set(kSizes, attribute, value, bytes);
}

// The algorithm is the workspace that it was promised.
Status cublasLtMatmulAlgoGetHeuristic(Object /*handle*/, Object operation, Object a, Object /*b*/,
                                      Object /*c*/, Object /*d*/, Object preference, int /*wanted*/,
                                      HeuristicResult* result, int* found) {
  const Attributes& options = as<Attributes>(operation);
  const Attributes& hints = as<Attributes>(preference);
  const Matrices& matrices = as<Layout>(a).matrices;
  const bool grouped = matrices.rows != nullptr;
  if (has_fault("no_memory")) return CUBLAS_STATUS_ALLOC_FAILED;
  if (has_fault("no_kernel") || options[CUBLASLT_MATMUL_DESC_EPILOGUE] != 0 ||
      (!grouped && size_of(matrices.first.dtype) > 1))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  if (grouped && (hints[CUBLASLT_MATMUL_PREF_GROUPED_AVERAGE_REDUCTION_DIM] <= 0 ||
                  hints[CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_ROWS] <= 0 ||
                  hints[CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_COLS] <= 0))
    return CUBLAS_STATUS_INVALID_VALUE;
  *result = {{{static_cast<uint64_t>(hints[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES])}}};
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

Status cublasLtMatmul(Object /*handle*/, Object operation, const void* alpha, const void* a, Object a_layout,
                      const void* b, Object b_layout, const void* beta, const void* c, Object c_layout,
                      void* d, Object d_layout, const Algorithm* algorithm, void* workspace,
                      size_t workspace_bytes, cudaStream_t stream) {
  const Attributes& options = as<Attributes>(operation);
  Products all{.a = as<Layout>(a_layout).with(a, options[CUBLASLT_MATMUL_DESC_A_SCALE_POINTER]),
               .b = as<Layout>(b_layout).with(b, options[CUBLASLT_MATMUL_DESC_B_SCALE_POINTER]),
               .c = as<Layout>(c_layout).with(c),
               .d = as<Layout>(d_layout).with(d),
               .transpose_a = options[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T,
               .transpose_b = options[CUBLASLT_MATMUL_DESC_TRANSB] == CUBLAS_OP_T,
               .skips_empty_groups = has_fault("empty_groups"),
               .skips_last_row = has_fault("last_row")};
  const auto is_aligned = [](const void* pointer, int bytes) {
    return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
  };
  const bool grouped = all.d.rows != nullptr;
  const bool scaled = all.a.first.scales != nullptr;
  bool valid = is_aligned(workspace, 256) && workspace_bytes >= algorithm->data[0];
  for (const Matrices& matrices : {all.a, all.b, all.c, all.d}) {
    valid = valid && matrices.count == all.d.count && (matrices.rows != nullptr) == grouped &&
            is_aligned(matrices.first.data, 16) && is_aligned(matrices.first.scales, 16);
  }
  for (const Constant mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE})
    valid = valid && (options[mode] == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0) == scaled;
  for (const Constant of_groups : {CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_MATMUL_DESC_ALPHA_BATCH_STRIDE,
                                   CUBLASLT_MATMUL_DESC_BETA_BATCH_STRIDE})
    valid = valid && options[of_groups] == (grouped ? 1 : 0);
  if (!valid || (grouped && !(is_aligned(alpha, 16) && is_aligned(beta, 16))))
    return CUBLAS_STATUS_INVALID_VALUE;
  if (grouped) {
    all.alphas = static_cast<const float* const*>(alpha);
    all.betas = static_cast<const float* const*>(beta);
    ++grouped_calls[scaled ? 1 : 0];
  } else {
    all.alpha = *static_cast<const float*>(alpha);
    all.beta = *static_cast<const float*>(beta);
  }
  // The whole workspace is the library's to write.
  cudaMemsetAsync(workspace, 0xFF, workspace_bytes, stream);
  multiply<<<512, 256, 0, stream>>>(all);
  return cudaGetLastError() == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace turnout::stand_in
