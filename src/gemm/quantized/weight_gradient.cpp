// The weight gradient. A recipe's FP8 codes go to a ScaledGroupProduct, and the others are widened exactly to
// bfloat16. The Hadamard transform of NVFP4 is orthogonal and cancels in the product, so it is not undone.
#include <utility>

#include "gemm/quantized/products.h"
#include "gemm/quantized/steps.h"
#include "gemm/scaled.h"

namespace turnout::gemm {
namespace {

using quant::QuantizedTensor;

// Calls body(out, the first column of `grad` that it takes).
template <typename Body>
void for_each_output(const WeightGradient& product, Body&& body) {
  if (product.out) body(product.out, 0);
  if (product.last_out) body(product.last_out, product.grad.cols - product.last_out.first.cols);
}

QuantizedTensor quantize_columns(Stage& stage, const WeightGradient& product, Role role) {
  const Matrix& rows = role == Role::kGradient ? product.grad : product.x;
  return quantize_groups(stage, product.recipe, role, rows, product.groups, true);
}

Scales column_scales(const QuantizedTensor& tensor, int64_t first_column) {
  const MatrixStack& scales = tensor.col.scales;
  if (tensor.format.scales_whole_parts())
    return {.values = {{scales.first.data, 1, 1, 0, 0}, tensor.parts, 1}};
  const Matrix all_slots{scales.first.data, tensor.cols, tensor.bands, 1, scales.stride};
  return {.values = {all_slots.row_range(first_column, tensor.cols - first_column), 1, 0}};
}

void multiply_fp8(Stage stage, const WeightGradient& product) {
  const QuantizedTensor x = quantize_columns(stage, product, Role::kActivation);
  const QuantizedTensor grad = quantize_columns(stage, product, Role::kGradient);
  for_each_output(product, [&](const MatrixStack& out, int64_t first) {
    stage.launch(ScaledGroupProduct{.groups = product.groups,
                                    .first_blocks = x.first_slots(),
                                    .x = x.fp8_codes(true).first,
                                    .x_scales = column_scales(x, 0),
                                    .y = grad.fp8_codes(true).first.row_range(first, out.first.cols),
                                    .y_scales = column_scales(grad, first),
                                    .out = out,
                                    .accumulate = product.accumulate});
  });
}

Matrix widen_columns(Stage& stage, const QuantizedTensor& tensor) {
  const int64_t rows = tensor.hadamard ? int64_t{quant::kTileSide} * tensor.bands : tensor.rows;
  const Matrix values = stage.take_matrix(DType::kBFloat16, rows, tensor.cols);
  stage.launch(quant::DequantizeJob{.from = tensor,
                                    .columnwise = true,
                                    .out = {values, 1, 0},
                                    .zero_fill = false,
                                    .exact = true,
                                    .as_stored = tensor.hadamard});
  return values;
}

void multiply_widened(Stage stage, const WeightGradient& product) {
  const QuantizedTensor x = quantize_columns(stage, product, Role::kActivation);
  const QuantizedTensor grad = quantize_columns(stage, product, Role::kGradient);
  GroupProduct widened{
      .groups = product.groups, .x = widen_columns(stage, x), .accumulate = product.accumulate};
  const Matrix grad_values = widen_columns(stage, grad);
  if (x.hadamard) {
    const int32_t count = product.groups.count;
    widened.groups = {stage.take<GroupSummary>(1), stage.take<GroupSpan>(count), count,
                      static_cast<int32_t>(grad_values.rows)};
    widened.factors = Matrix::packed(stage.take<float>(count), DType::kFloat32, count, 1);
    stage.for_each(count, PadGroups{x, grad, product.groups, widened.groups, widened.factors.at<float>(0)});
  }
  for_each_output(product, [&](const MatrixStack& out, int64_t first) {
    widened.y = grad_values.columns(first, out.first.cols);
    widened.out = out;
    stage.launch(widened);
  });
}

// Only a GroupProduct's x can be gathered, so a gathered gradient takes its place.
void multiply_plain(const Stage& stage, const WeightGradient& product) {
  for_each_output(product, [&](const MatrixStack& out, int64_t first) {
    GroupProduct plain{.groups = product.groups,
                       .x = product.x,
                       .gather = product.gathered != Gathered::kNeither,
                       .slots = product.slots,
                       .y = product.grad.columns(first, out.first.cols),
                       .out = out,
                       .accumulate = product.accumulate};
    if (product.gathered == Gathered::kGrad) {
      std::swap(plain.x, plain.y);
      plain.out = out.transposed();
    }
    stage.launch(plain);
  });
}

}  // namespace

void multiply(Stage stage, const WeightGradient& product) {
  if (!product.recipe) return multiply_plain(stage, product);
  if (product.groups.count == 0 || product.x.cols == 0 || product.grad.cols == 0) return;
  const turnout_recipe kind = product.recipe.kind;
  if (kind == TURNOUT_RECIPE_FP8 || kind == TURNOUT_RECIPE_FP8_BLOCK) return multiply_fp8(stage, product);
  multiply_widened(stage, product);
}

}  // namespace turnout::gemm
