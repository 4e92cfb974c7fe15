// Strided batched products from cuBLASLt. No CUDA header is needed to include this.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace turnout::cuda {

// What its fastest kernels need. It is told of no more, so that bits do not depend on an allocator's luck.
inline constexpr int kBlasAlignment = 16;

inline constexpr size_t kLeastMxfp8BlasRelease = 120800;

// Column-major matrices as they are stored.
struct BlasMatrix {
  void* data;
  const void* scales;  // of MXFP8: swizzled, batch after batch
  DType dtype;
  int64_t rows;
  int64_t cols;
  int64_t ld;
  int64_t stride;

  // In bytes, of every column of every batch.
  uint32_t alignment() const {
    const uint64_t bits = reinterpret_cast<uintptr_t>(data) | (ld | stride) * size_of(dtype) | kBlasAlignment;
    return static_cast<uint32_t>(bits & ~(bits - 1));
  }
};

// d = alpha op(a) op(b) + beta c. c has d's type, and may be d or have a leading dimension of 0.
struct BlasProduct {
  BlasMatrix a;
  BlasMatrix b;
  BlasMatrix c;
  BlasMatrix d;
  int32_t batches;
  bool transpose_a;
  bool transpose_b;
  float alpha;
  float beta;
  bool tf32;  // float32 operands may be rounded to it
};

// Accumulators are float32, summed in a fixed order. Returns false, having launched nothing, if there is no
// such kernel. The workspace is 256-byte aligned.
bool blas_multiply(void* stream, const BlasProduct& product, void* workspace, uint64_t workspace_bytes);

}  // namespace turnout::cuda
