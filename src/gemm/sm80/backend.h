// The GPU backend for every card from sm_80 on, and for any type, strides and alignment. A row's bits never
// depend on the other rows. No dimension of an output is zero.
#pragma once

#include "gemm/one_token.h"
#include "gemm/operands.h"

namespace turnout::gemm::sm80 {

inline constexpr int kMostTokenSlots = 12;

inline bool takes(const Problem& product) {
  return is_basic(product) || (is_packed(product) && (product.next == nullptr || is_packed(*product.next)));
}

// Beside packed weights, it takes plain ones whose columns are contiguous, with rows in aligned pieces.
inline bool takes_one_token(const OneToken& token) {
  const auto has_lines = [](const Operand& weight) { return !weight || weight.matrix().row_stride == 1; };
  const auto streams = [&](const Problem& product) {
    const Matrix& rows = product.a.matrix();
    if (product.has_quantized_operand()) return is_packed(product);
    return size_of(rows.dtype) == 2 && rows.rows_aligned() && rows.cols > 0 && rows.cols % 8 == 0 &&
           has_lines(product.b) && has_lines(product.second.b);
  };
  return token.product.groups.rows <= kMostTokenSlots && streams(token.product) &&
         streams(*token.product.next);
}

void run_fprop_or_dgrad(void* stream, const Problem& product);
void run_wgrad(void* stream, const Problem& product);
void run_bgrad(void* stream, const Problem& product);
void run_epilogue(void* stream, const Problem& product);
void run_scaled(void* stream, const Problem& product);
void run_packed(void* stream, const Problem& product);
// `follows` says that the kernel before is the product whose `next` this is.
void run_streaming(void* stream, const Problem& product, bool follows);
void run_one_token(void* stream, const OneToken& token);

inline void run(void* stream, const Problem& product, void* /*workspace*/) {
  if (product.kind == Kind::kBgrad) return run_bgrad(stream, product);
  if (product.kind == Kind::kEpilogue) return run_epilogue(stream, product);
  if (product.b.quantized != nullptr) return run_packed(stream, product);
  if (product.scales_steps()) return run_scaled(stream, product);
  (product.kind == Kind::kWgrad ? run_wgrad : run_fprop_or_dgrad)(stream, product);
}

}  // namespace turnout::gemm::sm80
