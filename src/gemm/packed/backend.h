// A RowProduct on any GPU whose weights stay packed until they are in registers: the kernels for few rows.
#pragma once

#include "gemm/products.h"
#include "quant/layout.h"

namespace turnout::gemm::packed {

// In place of a product's w, second_w and factors. Each has one part of [out, in] per group, whose row-wise
// copy is read: in any format, at any strides and alignment. Every float32 scale is applied in float32.
struct Weights {
  quant::QuantizedTensor first;
  quant::QuantizedTensor second;  // optional up columns of kActivate, of the first's format and shape
};

// Up to this mean number of rows in a group, the kernel beats widening the weights into scratch, on an H100.
inline constexpr int kFewRows = 256;

// x is bfloat16, and the epilogue kStore or kActivate. A row's bits never depend on the other rows.
void run(void* stream, const RowProduct& product, const Weights& weights);
void run(void* stream, const RowProductChain& chain, const Weights& first, const Weights& second);

}  // namespace turnout::gemm::packed
