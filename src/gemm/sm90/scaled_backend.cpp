// The scaled products on the Hopper kernel.
#include "cuda/device.h"
#include "gemm/operands.h"
#include "gemm/quantizing_epilogue.h"
#include "gemm/sm90/backend.h"
#include "gemm/sm90/layouts.h"
#include "gemm/sm90/params.h"

namespace turnout::gemm::sm90 {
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

// The loader keeps the place of a line's scale in 32 bits.
bool can_reach(const Scales& scales) {
  const Matrix& values = scales.values.first;
  return !scales || (values.rows - 1) * values.row_stride <= UINT32_MAX;
}

bool differs_within_boxes(const Scales& scales, int64_t columns) {
  return scales.values && scales.values.first.row_stride != 0 && scales.line_run < columns &&
         scales.line_run % cuda::kBoxSide != 0;
}

Params scaled_params(Extents extents, const Problem& product) {
  const auto or_none = [](const Scales& scales) { return scales ? scales : Scales{}; };
  const bool column_scales = differs_within_boxes(product.b.scales, extents.n);
  if (column_scales || quantizes_results(product)) extents.operand_boxes = kScaledOperandBoxes;
  Tiling tiling = choose_tiling(extents, cuda::usable_sms());
  if (quantizes_results(product) && product.multiplies_pairs()) tiling.tile_n = kWideTileN;
  tiling.stages = min_of(extents.operand_boxes * kTileK / (kTileM + tiling.tile_n), kMaxScaledStages);
  return {.groups = product.groups,
          .tiling = tiling,
          .fixed = static_cast<int32_t>(extents.fixed),
          .n = static_cast<int32_t>(extents.n),
          .zero_fill = product.epilogue.zero_fill,
          .accumulate = product.epilogue.accumulate,
          .out = product.out.data,
          .bias = product.epilogue.bias,
          .bias_in_vectors = loads_in_vectors(product.epilogue.bias, DType::kBFloat16),
          .scaled = true,
          .column_scales = column_scales,
          .a_scales = or_none(product.a.scales),
          .b_scales = or_none(product.b.scales),
          .first_blocks = product.first_blocks};
}

// [lines, depth]
MatrixStack wgrad_lines(const Operand& operand) {
  return stack_of_one(as_loaded(operand.matrix().transposed()));
}

bool takes_wgrad(const Problem& product) {
  const auto can_read = [](const Operand& operand) {
    return cuda::is_mappable(wgrad_lines(operand)) &&
           holds_for_whole_steps(operand.scales, operand.matrix().transposed());
  };
  // No recipe multiplies two gradients.
  const bool both_e5m2 = product.a.dtype() == DType::kFloat8E5M2 && product.b.dtype() == DType::kFloat8E5M2;
  return !both_e5m2 && can_read(product.a) && can_read(product.b) &&
         can_write(as_stored(product.out.data, is_k_major(product.out.data)));
}

// Results are stored along N.
void run_wgrad(void* stream, const Problem& product) {
  const Extents extents{product.groups.count,
                        product.groups.rows,
                        product.a.matrix().cols,
                        product.b.matrix().cols,
                        true,
                        kOperandBoxes,
                        product.groups.likely_rows()};
  Params params = scaled_params(extents, product);
  params.a_map = cuda::map_stack(wgrad_lines(product.a));
  params.b_maps[0] = cuda::map_stack(wgrad_lines(product.b));
  if (!is_float32(params.out.first)) params.out_map = cuda::map_stack(params.out, kWarpRows);
  launch_scaled_wgrad(stream, params, product.a.dtype(), product.b.dtype());
}

bool has_paired_gates(const Problem& product) {
  return product.multiplies_pairs() && !product.epilogue.activation.interleaved;
}

// The fused FP8 layer's own operands and results are aligned, and have a scale for each step.
bool takes_quantizing(const Problem& product) {
  const bool can_pair = !has_paired_gates(product) || product.output_width() % cuda::kBoxSide == 0;
  // The loader finds a token's codes by a 32-bit count of 16-byte vectors.
  const Matrix& x = product.a.matrix();
  const bool can_gather = !product.a.gathered || x.rows * x.row_stride / 16 <= UINT32_MAX;
  return can_pair && can_gather && product.b.dtype() == DType::kFloat8E4M3 && is_k_major(product.b.data) &&
         cuda::is_mappable(as_loaded(x)) && cuda::is_mappable(as_loaded(product.b.data.transposed()));
}

void run_quantizing(void* stream, const Problem& product, uint32_t awaited_squares) {
  const Epilogue& epilogue = product.epilogue;
  const Matrix x = as_loaded(product.a.matrix());
  const MatrixStack w = as_loaded(product.b.data.transposed());
  Params params = scaled_params({product.groups.count, product.groups.rows, x.cols, w.first.rows, false,
                                 kOperandBoxes, product.groups.likely_rows()},
                                product);
  params.awaited_squares = awaited_squares;
  params.slots = product.slots;
  params.activation = epilogue.activation;
  params.kept_range = kept_range(epilogue.activation);
  params.preactivation = epilogue.preactivation;
  params.grad_preactivation = epilogue.grad_preactivation;
  params.dots = epilogue.dots;
  if (product.a.gathered) {
    params.gathered = x;
  } else {
    params.a_map = cuda::map_ragged_rows(x);
  }
  params.paired_gates = has_paired_gates(product);
  params.gate_columns = params.paired_gates ? params.n / 2 : 0;
  const int64_t lines = params.n - params.gate_columns;
  for (int64_t i = 0; i * lines < params.n; ++i)
    params.b_maps.at(i) = cuda::map_stack({w.first.row_range(i * lines, lines), w.count, w.stride});
  launch_quantizing(stream, params, epilogue.finish, product.a.dtype());
}

}  // namespace

bool takes_scaled(const Problem& product) {
  if (!can_reach(product.a.scales) || !can_reach(product.b.scales)) return false;
  if (quantizes_results(product)) return takes_quantizing(product);
  if (!is_basic(product)) return false;
  if (product.kind == Kind::kWgrad) return takes_wgrad(product);
  const Matrix& x = product.a.matrix();
  const bool k_major = is_k_major(product.b.data);
  return (k_major || !is_fp8(x)) && cuda::is_mappable(as_loaded(x)) &&
         cuda::is_mappable(as_loaded(as_stored(product.b.data, k_major))) &&
         can_write(stack_of_one(product.out.matrix())) && holds_for_whole_steps(product.a.scales, x) &&
         holds_for_whole_steps(product.b.scales, x);
}

void run_scaled(void* stream, const Problem& product, uint32_t awaited_squares) {
  if (quantizes_results(product)) return run_quantizing(stream, product, awaited_squares);
  if (product.kind == Kind::kWgrad)
    return run_wgrad(stream, is_k_major(product.out.data) ? transposed(product) : product);
  const Matrix x = as_loaded(product.a.matrix());
  const Matrix& out = product.out.matrix();
  Params params = scaled_params({product.groups.count, product.groups.rows, x.cols, out.cols, false,
                                 kOperandBoxes, product.groups.likely_rows()},
                                product);
  params.awaited_squares = awaited_squares;
  const bool k_major = is_k_major(product.b.data);
  params.a_map = cuda::map_ragged_rows(x);
  params.b_maps[0] = cuda::map_stack(as_loaded(as_stored(product.b.data, k_major)));
  if (!is_float32(out)) params.out_map = cuda::map_ragged_rows(out, kWarpRows);
  launch_scaled_fprop_or_dgrad(stream, params, product.a.dtype(), product.b.dtype(), k_major);
}

}  // namespace turnout::gemm::sm90
