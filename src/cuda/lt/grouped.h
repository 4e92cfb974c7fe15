// Grouped products from cuBLASLt, whose shapes lie on the device. No CUDA header is needed to include this.
#pragma once

#include <cstdint>

#include "cuda/lt/library.h"

namespace turnout::cuda {

// Release 13.2 has the functions, but gives wrong weight gradients for empty groups.
inline constexpr size_t kLeastGroupedBlasRelease = 130300;
inline constexpr int64_t kGroupedBlasWorkspaceBytes = int64_t{32} << 20;

// A column-major matrix for each group, as it is stored. Arrays, matrices and columns are 16-byte aligned.
struct BlasMatrices {
  DType dtype;
  void** data;
  int32_t* rows;
  int32_t* cols;
  int32_t* ld;
  const void** scales;  // of MXFP8, swizzled
};

// d = alpha op(a) op(b) + beta d, for each group. Any group's sizes may be 0.
struct BlasGroups {
  BlasMatrices a;
  BlasMatrices b;
  BlasMatrices d;
  const float** alphas;
  const float** betas;
  int32_t count;
  bool transpose_a;
  bool transpose_b;
  // Of a typical group, for the choice of a kernel.
  int64_t mean_rows;
  int64_t mean_cols;
  int64_t mean_depth;
};

// These two need no GPU.
lt::Matmul describe(const BlasGroups& groups, int32_t sms);
lt::Descriptor preference_for(const BlasGroups& groups);

// Fails as TURNOUT_UNSUPPORTED, having launched nothing, if there is no such library or kernel.
void blas_multiply_groups(void* stream, const BlasGroups& groups, void* workspace);

}  // namespace turnout::cuda
