// What we use of cuBLASLt's binary interface, under its own names. Its header comes only with a package of
// 400 MB, and lacks the grouped names before release 13.1. A test compares this file with the real one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace turnout::cuda::lt {

enum Constant : int32_t {
  CUBLAS_STATUS_SUCCESS = 0,
  CUBLAS_STATUS_ALLOC_FAILED = 3,
  CUBLAS_STATUS_INVALID_VALUE = 7,
  CUBLAS_STATUS_NOT_SUPPORTED = 15,
  CUBLAS_OP_N = 0,
  CUBLAS_OP_T = 1,
  CUBLAS_COMPUTE_32F = 68,
  CUBLAS_COMPUTE_32F_FAST_TF32 = 77,
  CUBLASLT_EPILOGUE_BIAS = 4,
  CUBLASLT_POINTER_MODE_DEVICE = 1,
  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2,
  CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0 = 2,

  CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5,
  CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6,

  CUBLASLT_MATMUL_DESC_POINTER_MODE = 2,
  CUBLASLT_MATMUL_DESC_TRANSA = 3,
  CUBLASLT_MATMUL_DESC_TRANSB = 4,
  CUBLASLT_MATMUL_DESC_EPILOGUE = 7,
  CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8,
  CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE = 10,
  CUBLASLT_MATMUL_DESC_ALPHA_VECTOR_BATCH_STRIDE = 14,
  CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET = 15,
  CUBLASLT_MATMUL_DESC_A_SCALE_POINTER = 17,
  CUBLASLT_MATMUL_DESC_B_SCALE_POINTER = 18,
  CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE = 26,
  CUBLASLT_MATMUL_DESC_A_SCALE_MODE = 31,
  CUBLASLT_MATMUL_DESC_B_SCALE_MODE = 32,
  CUBLASLT_MATMUL_DESC_ALPHA_BATCH_STRIDE = 39,
  CUBLASLT_MATMUL_DESC_BETA_BATCH_STRIDE = 40,

  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
  CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8,
  CUBLASLT_MATMUL_PREF_GROUPED_AVERAGE_REDUCTION_DIM = 13,
  CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_ROWS = 14,
  CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_COLS = 15,
};

using Status = int32_t;
// A handle or a descriptor.
using Object = void*;

struct Algorithm {
  uint64_t data[8];
};

struct HeuristicResult {
  Algorithm algo;
  size_t workspaceSize;
  Status state;
  float wavesCount;
  int reserved[4];
};

// Each function's type, without the prefix "cublasLt".
namespace signature {
using Destroy = Status(Object);
using Set = Status(Object, int32_t attribute, const void* value, size_t bytes);

using Create = Status(Object*);
using GetStatusString = const char*(Status);
using GetVersion = size_t();
using GroupedMatrixLayoutCreate = Status(Object*, int32_t type, int groups, const void* rows,
                                         const void* cols, const void* ld);
using Matmul = Status(Object handle, Object operation, const void* alpha, const void* a, Object a_layout,
                      const void* b, Object b_layout, const void* beta, const void* c, Object c_layout,
                      void* d, Object d_layout, const Algorithm*, void* workspace, size_t workspace_bytes,
                      void* stream);
using MatmulAlgoGetHeuristic = Status(Object handle, Object operation, Object a, Object b, Object c, Object d,
                                      Object preference, int wanted, HeuristicResult*, int* found);
using MatmulDescCreate = Status(Object*, int32_t compute_type, int32_t scale_type);
using MatmulDescDestroy = Destroy;
using MatmulDescSetAttribute = Set;
using MatmulPreferenceCreate = Status(Object*);
using MatmulPreferenceDestroy = Destroy;
using MatmulPreferenceSetAttribute = Set;
using MatrixLayoutCreate = Status(Object*, int32_t type, uint64_t rows, uint64_t cols, int64_t ld);
using MatrixLayoutDestroy = Destroy;
using MatrixLayoutSetAttribute = Set;
}  // namespace signature

}  // namespace turnout::cuda::lt
