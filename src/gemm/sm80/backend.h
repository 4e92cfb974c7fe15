// The GPU backend for every card from sm_80 on, and for any type, strides and alignment. A row's bits never
// depend on the other rows. No dimension of an output is zero.
#pragma once

#include "gemm/operands.h"

namespace turnout::gemm::sm80 {

inline bool takes(const Problem& product) {
  return is_basic(product) || (is_packed(product) && product.a.dtype() == DType::kBFloat16 &&
                               product.next == nullptr && !product.rounds_rows);
}

void run_fprop_or_dgrad(void* stream, const Problem& product);
void run_wgrad(void* stream, const Problem& product);
void run_bgrad(void* stream, const Problem& product);
void run_epilogue(void* stream, const Problem& product);
void run_scaled(void* stream, const Problem& product);
void run_packed(void* stream, const Problem& product);

inline void run(void* stream, const Problem& product, void* /*workspace*/) {
  if (product.kind == Kind::kBgrad) return run_bgrad(stream, product);
  if (product.kind == Kind::kEpilogue) return run_epilogue(stream, product);
  if (product.b.quantized != nullptr) return run_packed(stream, product);
  if (product.scales_steps()) return run_scaled(stream, product);
  (product.kind == Kind::kWgrad ? run_wgrad : run_fprop_or_dgrad)(stream, product);
}

}  // namespace turnout::gemm::sm80
