// A wgrad becomes one for each of its results, with any gathered operand on the left. FP8 codes go on with
// their scales, and other formats are dequantized exactly to bfloat16. The Hadamard transform of NVFP4 is
// orthogonal and cancels in the product, so it is not undone.
#include "gemm/fallback/fallback.h"
#include "gemm/fallback/steps.h"
#include "gemm/operands.h"
#include "gemm/quantizer.h"
#include "gemm/select.h"

namespace turnout::gemm::fallback {
namespace {

using quant::QuantizedTensor;

Operand codes_and_scales(const QuantizedTensor& tensor) {
  Operand operand = Operand::rows(tensor.fp8_codes(true).first.transposed());
  const MatrixStack& scales = tensor.col.scales;
  operand.scales.values =
      tensor.format.scales_whole_parts()
          ? MatrixStack{{scales.first.data, 1, 1, 0, 0}, tensor.parts, 1}
          : MatrixStack{{scales.first.data, tensor.cols, tensor.bands, 1, scales.stride}, 1, 0};
  return operand;
}

// With the Hadamard transform, each split stays in its bands.
Operand dequantized(Stage& stage, const Operand& operand) {
  if (is_rounded(operand)) return {operand.data};
  const QuantizedTensor& tensor = *operand.quantized;
  const int64_t rows = tensor.hadamard ? int64_t{quant::kTileSide} * tensor.bands : tensor.rows;
  const Operand values = Operand::rows(stage.take_matrix(DType::kBFloat16, rows, tensor.cols));
  stage.launch(quant::DequantizeJob{.from = tensor,
                                    .columnwise = true,
                                    .out = values.data,
                                    .zero_fill = false,
                                    .exact = true,
                                    .as_stored = tensor.hadamard});
  return values;
}

// The operands are a recipe's column-wise copies, whose splits are the groups.
Problem without_formats(Stage& stage, Problem product) {
  const QuantizedTensor& x = *product.a.quantized;
  const QuantizedTensor& grad = *product.b.quantized;
  if (x.format.has_float_scales()) {
    product.a = codes_and_scales(x);
    product.b = codes_and_scales(grad);
    product.first_blocks = x.first_bands();
    return product;
  }
  product.a = dequantized(stage, product.a);
  product.b = dequantized(stage, product.b);
  if (!x.format.needs_part_amax()) return product;
  const GroupTable groups = product.groups;
  if (x.hadamard) {
    product.groups = {stage.take<GroupSummary>(1), stage.take<GroupSpan>(groups.count), groups.count,
                      static_cast<int32_t>(product.a.matrix().rows)};
  }
  auto* factors = stage.take<float>(groups.count);
  stage.for_each(groups.count, PadGroups{x, grad, groups, product.groups, factors});
  product.b.scales = group_factors(factors, groups.count);
  return product;
}

// Of the result `out`, for the columns of b from `first` on.
void run_part(const Stage& stage, Problem product, const Operand& out, int64_t first) {
  if (!out) return;
  const int64_t width = out.matrix().cols;
  product.out = out;
  product.last_out = {};
  product.b.data = product.b.data.columns(first, width);
  product.b.scales.values.first = product.b.scales.values.first.row_range(first, width);
  gemm::run(stage, product.b.gathered ? transposed(product) : product);
}

}  // namespace

void run_wgrad(Stage stage, const Problem& product) {
  const Problem plain = product.has_quantized_operand() ? without_formats(stage, product) : product;
  run_part(stage, plain, product.out, 0);
  run_part(stage, plain, product.last_out, product.b.matrix().cols - product.last_out.matrix().cols);
}

}  // namespace turnout::gemm::fallback
