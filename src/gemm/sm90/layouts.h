// Which matrices the Hopper kernel can read and write.
#pragma once

#include "cuda/tensor_map.h"
#include "gemm/groups.h"

namespace turnout::gemm::sm90 {

inline constexpr int kVector = 8;  // elements that a thread moves at once

inline bool is_vectorizable(const Matrix& matrix) {
  return !matrix || (matrix.rows_aligned() && matrix.cols % kVector == 0 && matrix.row_stride <= INT32_MAX);
}

inline bool can_read_rows(const Matrix& x) { return cuda::is_mappable(x) && x.cols % kVector == 0; }

// Gathered rows have no tensor map to bound them, yet are numbered as its rows are.
inline bool can_number_rows(const GroupTable& groups) { return groups.rows <= cuda::kMaxMapLength; }

inline bool can_store(const Matrix& out, DType operands) {
  return (out.dtype == operands || out.dtype == DType::kFloat32) && is_vectorizable(out);
}

inline bool loads_in_vectors(const Matrix& bias, DType dtype) {
  return bias && bias.dtype == dtype && is_vectorizable(bias);
}

inline bool is_k_major(const MatrixStack& w) { return w.first.col_stride != 1; }

// With its contiguous axis last.
inline MatrixStack as_stored(const MatrixStack& w, bool k_major) { return k_major ? w.transposed() : w; }

}  // namespace turnout::gemm::sm90
