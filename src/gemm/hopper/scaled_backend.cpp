// The scaled products on the Hopper kernel.
#include <utility>

#include "cuda/device.h"
#include "gemm/hopper/backend.h"
#include "gemm/hopper/layouts.h"
#include "gemm/hopper/params.h"

namespace turnout::gemm::hopper {
namespace {

bool is_fp8(const Matrix& matrix) { return size_of(matrix.dtype) == 1; }

// An operand as the loader sees it, which is with 16-bit elements; or nothing, if FP8 values do not pair up.
Matrix as_loaded(const Matrix& matrix) {
  if (!is_fp8(matrix)) return matrix;
  if (matrix.col_stride != 1 || matrix.cols % 2 != 0 || matrix.row_stride % 2 != 0) return {};
  return {matrix.data, matrix.rows, matrix.cols / 2, matrix.row_stride / 2, 1, DType::kBFloat16};
}

MatrixStack as_loaded(const MatrixStack& stack) {
  if (!is_fp8(stack.first)) return stack;
  return {stack.stride % 2 == 0 ? as_loaded(stack.first) : Matrix{}, stack.count, stack.stride / 2};
}

MatrixStack stack_of_one(const Matrix& matrix) { return {matrix, 1, matrix.rows * matrix.row_stride}; }

bool is_float32(const Matrix& matrix) { return matrix.dtype == DType::kFloat32; }

bool can_write(const MatrixStack& out) {
  return is_vectorizable(out.first) && out.stride % kVector == 0 &&
         (is_float32(out.first) || cuda::is_mappable(out));
}

bool holds_for_whole_steps(const Scales& scales, const Matrix& a) {
  return !scales.values || scales.values.first.col_stride == 0 || scales.depth_run >= a.cols ||
         scales.depth_run % (is_fp8(a) ? 2 * kTileK : kTileK) == 0;
}

bool differs_within_half_tiles(const Scales& scales, int64_t columns) {
  return scales.values && scales.values.first.row_stride != 0 && scales.line_run < columns &&
         scales.line_run % kNarrowTileN != 0;
}

Params scaled_params(const Extents& extents, const GroupTable& groups, const Scales& a, const Scales& b) {
  Params params{.groups = groups,
                .tiling = choose_tiling(extents, cuda::usable_sms()),
                .fixed = static_cast<int32_t>(extents.fixed),
                .n = static_cast<int32_t>(extents.n),
                .scaled = true,
                .column_scales = differs_within_half_tiles(b, extents.n),
                .a_scales = a.values ? a : Scales{},
                .b_scales = b.values ? b : Scales{}};
  return params;
}

}  // namespace

bool supports(const ScaledRowProduct& product) {
  const bool k_major = is_k_major(product.w);
  return product.groups.rows > 0 && (k_major || !is_fp8(product.x)) &&
         cuda::is_mappable(as_loaded(product.x)) &&
         cuda::is_mappable(as_loaded(as_stored(product.w, k_major))) &&
         can_write(stack_of_one(product.out)) && holds_for_whole_steps(product.x_scales, product.x) &&
         holds_for_whole_steps(product.w_scales, product.x);
}

bool supports(const ScaledGroupProduct& product) {
  const MatrixStack out = as_stored(product.out, is_k_major(product.out));
  const auto can_read = [](const Matrix& operand, const Scales& scales) {
    return cuda::is_mappable(stack_of_one(as_loaded(operand))) && holds_for_whole_steps(scales, operand);
  };
  // No recipe multiplies two gradients.
  const bool both_e5m2 = product.x.dtype == DType::kFloat8E5M2 && product.y.dtype == DType::kFloat8E5M2;
  return !both_e5m2 && can_read(product.x, product.x_scales) && can_read(product.y, product.y_scales) &&
         can_write(out);
}

void run(void* stream, const ScaledRowProduct& product) {
  const Matrix x = as_loaded(product.x);
  const Extents extents{product.groups.count, product.groups.rows, x.cols, product.out.cols, false,
                        kScaledOperandBoxes};
  Params params = scaled_params(extents, product.groups, product.x_scales, product.w_scales);
  const bool k_major = is_k_major(product.w);
  params.a_map = cuda::map_ragged_rows(x);
  params.b_maps[0] = cuda::map_stack(as_loaded(as_stored(product.w, k_major)));
  params.zero_fill = product.zero_fill;
  params.accumulate = product.accumulate;
  params.out = {product.out, 1, 0};
  if (!is_float32(product.out)) params.out_map = cuda::map_ragged_rows(product.out, kWarpRows);
  params.bias = product.bias;
  params.bias_in_vectors = loads_in_vectors(product.bias, DType::kBFloat16);
  launch_scaled_row_product(stream, params, product.x.dtype, product.w.first.dtype, k_major);
}

void run(void* stream, const ScaledGroupProduct& product) {
  // Results are stored along N.
  const bool swapped = is_k_major(product.out);
  const Matrix& a = swapped ? product.y : product.x;
  const Matrix& b = swapped ? product.x : product.y;
  const Extents extents{product.groups.count, product.groups.rows, a.rows, b.rows, true, kScaledOperandBoxes};
  Params params = scaled_params(extents, product.groups, swapped ? product.y_scales : product.x_scales,
                                swapped ? product.x_scales : product.y_scales);
  params.a_map = cuda::map_stack(stack_of_one(as_loaded(a)));
  params.b_maps[0] = cuda::map_stack(stack_of_one(as_loaded(b)));
  params.accumulate = product.accumulate;
  params.out = as_stored(product.out, swapped);
  if (!is_float32(params.out.first)) params.out_map = cuda::map_stack(params.out, kWarpRows);
  params.first_blocks = product.first_blocks;
  launch_scaled_group_product(stream, params, a.dtype, b.dtype);
}

}  // namespace turnout::gemm::hopper
