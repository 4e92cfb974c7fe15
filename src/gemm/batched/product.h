// The batched product as backends take it, in row-major terms: BLAS's B is on the left and its A on the
// right.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "gemm/range.h"
#include "quant/layout.h"

namespace turnout::gemm::batched {

inline MatrixStack window(const MatrixStack& stack, Range batches, Range rows, Range cols) {
  if (!stack) return {};
  return {block(stack[batches.begin], rows, cols), batches.size, stack.stride};
}

// A factor. A *line* is what one row or column of the result reads of it, and *depth* runs along the sum.
struct Operand {
  MatrixStack stored;       // with contiguous rows; MXFP8 codes have their float8 type
  bool transposed = false;  // it is stored [depth, lines]
  MatrixStack scales;       // MXFP8 only, indexed as [outer, inner]
  bool swizzled = false;
  bool columnwise = false;  // blocks run down the stored rows

  bool is_quantized() const { return size_of(stored.first.dtype) == 1; }
  bool blocks_along_depth() const { return columnwise == transposed; }
  // Of the numbers that are multiplied.
  DType value_type() const { return is_quantized() ? DType::kBFloat16 : stored.first.dtype; }
  // [lines, depth]
  MatrixStack matrices() const { return transposed ? stored.transposed() : stored; }

  // Ranges of MXFP8 begin at multiples of quant::kTileSide. With swizzled scales, the one that blocks run
  // along is whole.
  Operand window(Range batches, Range lines, Range depth) const;
  quant::QuantizedTensor quantized() const;
};

// out = alpha * left right^T + beta * c, for each batch.
struct Product {
  Operand left;
  Operand right;
  MatrixStack c;    // absent if beta is 0; it may be `out`, or repeat one row
  MatrixStack out;  // like c, with contiguous rows and of any float type
  float alpha = 1;
  float beta = 0;
  bool native_mxfp8 = false;
  bool allow_tf32 = false;

  int64_t depth() const { return left.matrices().first.cols; }
};

// For unquantized operands, and no size of 0.
void run_on_cpu(const Product& product);

}  // namespace turnout::gemm::batched
