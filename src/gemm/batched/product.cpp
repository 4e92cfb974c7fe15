#include "gemm/batched/product.h"

namespace turnout::gemm::batched {

Operand Operand::window(Range batches, Range lines, Range depth) const {
  const Range rows = transposed ? depth : lines;
  const Range cols = transposed ? lines : depth;
  Operand part = *this;
  part.stored = batched::window(stored, batches, rows, cols);
  if (!is_quantized()) return part;
  constexpr int64_t kBlock = quant::block_length(quant::Family::kMxFp8);
  const Range blocked = columnwise ? rows : cols;
  // A band of 128 lines starts at the same byte in both layouts of padded scales.
  part.scales = batched::window(scales, batches, columnwise ? cols : rows,
                                {blocked.begin / kBlock, ceil_div(blocked.size, kBlock)});
  return part;
}

quant::QuantizedTensor Operand::quantized() const {
  quant::QuantizedTensor tensor;
  tensor.format.e5m2 = stored.first.dtype == DType::kFloat8E5M2;
  tensor.swizzled = swizzled;
  tensor.parts = static_cast<int>(stored.count);
  tensor.rows = static_cast<int>(stored.first.rows);
  tensor.cols = static_cast<int>(stored.first.cols);
  tensor.bands = tensor.parts * quant::pieces(tensor.rows, quant::kTileSide);
  (columnwise ? tensor.col : tensor.row) = {.present = true, .codes = stored, .scales = scales};
  return tensor;
}

}  // namespace turnout::gemm::batched
