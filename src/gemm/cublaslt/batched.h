// A product in cuBLASLt's terms. Read column-major, our out = left right^T is its D = right left^T.
#pragma once

#include "cuda/lt/batched.h"
#include "gemm/batched/product.h"

namespace turnout::gemm::batched {

inline cuda::BlasMatrix column_major(const MatrixStack& stack, const void* scales = nullptr) {
  const Matrix& first = stack.first;
  return {first.data,
          scales,
          first.dtype,
          first.cols,
          first.rows,
          first.row_stride,
          stack.count > 1 ? stack.stride : 0};
}

inline cuda::BlasProduct column_major(const Product& product) {
  return {.a = column_major(product.right.stored, product.right.scales.first.data),
          .b = column_major(product.left.stored, product.left.scales.first.data),
          .c = column_major(product.c ? product.c : product.out),
          .d = column_major(product.out),
          .batches = static_cast<int32_t>(product.out.count),
          .transpose_a = !product.right.transposed,
          .transpose_b = product.left.transposed,
          .alpha = product.alpha,
          .beta = product.beta,
          .tf32 = product.allow_tf32 && product.left.value_type() == DType::kFloat32};
}

// Whether cuBLASLt has the types of a product's C and D.
inline bool blas_can_finish(const Product& product) {
  const DType out = product.out.first.dtype;
  return (out == DType::kFloat32 || out == product.left.value_type()) &&
         (!product.c || product.c.first.dtype == out);
}

// Whether Blackwell's MXFP8 tensor cores can take the operands as they are.
inline bool fits_native_mxfp8(const Product& product) {
  constexpr int kBytes = cuda::kBlasAlignment;
  const auto is_vectorizable = [](const MatrixStack& stack) {
    return column_major(stack).alignment() == kBytes &&
           stack.first.cols * size_of(stack.first.dtype) % kBytes == 0;
  };
  const auto fits = [&](const Operand& operand) {
    return operand.is_quantized() && operand.swizzled && operand.blocks_along_depth() &&
           is_vectorizable(operand.stored) &&
           reinterpret_cast<uintptr_t>(operand.scales.first.data) % kBytes == 0;
  };
  const auto is_e5m2 = [](const Operand& operand) {
    return operand.stored.first.dtype == DType::kFloat8E5M2;
  };
  return fits(product.left) && fits(product.right) && !(is_e5m2(product.left) && is_e5m2(product.right)) &&
         product.depth() % kBytes == 0 && is_vectorizable(product.out) &&
         (!product.c || is_vectorizable(product.c));
}

}  // namespace turnout::gemm::batched
