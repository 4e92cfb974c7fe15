#include "gemm/cublaslt/backend.h"

#include "gemm/cublaslt/steps.h"
#include "gemm/fallback/fallback.h"
#include "quant/jobs.h"

namespace turnout::gemm::cublaslt {
namespace {

constexpr int kAlignment = 16;
constexpr int kMxBlock = quant::block_length(quant::Family::kMxFp8);

bool is_column_major(const MatrixStack& stack) { return stack.first.col_stride != 1; }

MatrixStack with_contiguous_rows(const MatrixStack& stack) {
  return is_column_major(stack) ? stack.transposed() : stack;
}

bool has_whole_pieces(const Matrix& rows) {
  return rows.rows_aligned(kAlignment) && rows.cols * size_of(rows.dtype) % kAlignment == 0;
}

bool fits(const MatrixStack& stack) {
  const Matrix& first = stack.first;
  return has_whole_pieces(first) && first.row_stride >= first.cols && first.row_stride <= INT32_MAX &&
         (stack.count == 1 || stack.stride * size_of(first.dtype) % kAlignment == 0);
}

bool fits_mxfp8(const Operand& operand) {
  const quant::QuantizedTensor* tensor = operand.quantized;
  return tensor != nullptr && tensor->format.family == quant::Family::kMxFp8 &&
         tensor->cols % kMxBlock == 0 && fits(tensor->fp8_codes(operand.columnwise));
}

// Only a recipe's splits are known to be the groups. Their blocks always run along the sum.
bool takes_rows(const Operand& rows, const Problem& product) {
  if (product.has_quantized_operand())
    return fits_mxfp8(rows) && rows.quantized->is_scratch && !rows.gathered;
  return size_of(rows.dtype()) == 2 && rows.dtype() == product.b.dtype() && fits(rows.data);
}

bool takes_weights(const Operand& weights, const Problem& product) {
  if (!product.has_quantized_operand()) return fits(with_contiguous_rows(weights.data));
  return fits_mxfp8(weights) && weights.transposed != weights.columnwise &&
         weights.quantized->rows % kMxBlock == 0;
}

bool takes_operands(const Problem& product) {
  if (!takes_rows(product.a, product)) return false;
  if (product.kind == Kind::kWgrad ? !takes_rows(product.b, product) : !takes_weights(product.b, product))
    return false;
  if (product.second.b && !takes_weights(product.second.b, product)) return false;
  const auto is_e5m2 = [](const Operand& operand) {
    return operand.quantized != nullptr && operand.quantized->format.e5m2;
  };
  if (is_e5m2(product.a) && (is_e5m2(product.b) || is_e5m2(product.second.b))) return false;
  // Alpha holds one factor for each group.
  const Scales& scales = product.b.scales;
  return !product.a.scales &&
         (!scales || (scales.depth_run == kUnbounded && scales.values.first.row_stride == 0 &&
                      scales.values.first.col_stride == 0));
}

bool takes_results(const Problem& product) {
  const Epilogue& epilogue = product.epilogue;
  const DType dtype = product.activation_type();
  if (size_of(dtype) == 1) return false;
  if (!product.has_quantized_operand() && dtype != product.a.dtype() && dtype != DType::kFloat32)
    return false;
  if (product.kind == Kind::kWgrad)
    return product.b.matrix().cols == product.output_width() && fits(with_contiguous_rows(product.out.data));
  // A pair's up half is a result of its own.
  if (product.second.b && product.product_width() / 2 * size_of(dtype) % kAlignment != 0) return false;
  // A bias of a wider type would be rounded before it is added.
  if (epilogue.bias && (epilogue.bias.dtype != dtype || !has_whole_pieces(epilogue.bias))) return false;
  if (epilogue.finish == Finish::kStore) return fits(product.out.data) && !epilogue.accumulate;
  if (epilogue.finish == Finish::kActivate && epilogue.preactivation)
    return fits({epilogue.preactivation, 1});
  return product.product_width() * size_of(dtype) % kAlignment == 0;
}

// The codes as they lie, and their scales swizzled into scratch.
Stored stored_mxfp8(Stage& stage, const Operand& operand) {
  const quant::QuantizedTensor& tensor = *operand.quantized;
  const bool columnwise = operand.columnwise;
  const int64_t steps = tensor.is_split ? tensor.bands : tensor.parts;
  const quant::ScaleGrid grid = quant::scale_grid(
      tensor.format, columnwise, tensor.is_split ? quant::kTileSide : tensor.rows, tensor.cols);
  auto* scales = stage.take<uint8_t>(steps * grid.size());
  quant::ConvertJob job{tensor, tensor, columnwise};
  job.to.swizzled = true;
  const quant::Copy swizzled{
      .present = true,
      .scales = {Matrix::packed(scales, DType::kUInt8, grid.padded_outer, grid.padded_inner), steps,
                 grid.size()}};
  job.to.row = columnwise ? quant::Copy() : swizzled;
  job.to.col = columnwise ? swizzled : quant::Copy();
  stage.launch(job);
  return {tensor.fp8_codes(columnwise), tensor.is_split, scales, grid.size(),
          tensor.is_split ? tensor.first_bands() : nullptr};
}

Stored stored_rows(Stage& stage, const Problem& product, const Operand& rows) {
  if (rows.quantized != nullptr) return stored_mxfp8(stage, rows);
  if (!rows.gathered) return {rows.data, true};
  const FillRows copy{product.groups,
                      stage.take_matrix(rows.dtype(), product.groups.rows, rows.matrix().cols), rows.matrix(),
                      product.slots};
  stage.for_each(copy.items(), copy);
  return {{copy.out, 1}, true};
}

// Lists the groups of a product whose operands, transposes and means are given, and multiplies them.
void multiply_groups(Stage stage, const Problem& product, ListGroups list, const Multiply& multiply) {
  const int32_t count = product.groups.count;
  const auto arrays_for = [&](const Stored& stored) -> cuda::BlasMatrices {
    return {stored.values.first.dtype,  stage.take<void*>(count),
            stage.take<int32_t>(count), stage.take<int32_t>(count),
            stage.take<int32_t>(count), stored.scales != nullptr ? stage.take<const void*>(count) : nullptr};
  };
  list.groups = product.groups;
  list.factors = product.b.scales;
  list.beta = product.epilogue.bias || product.epilogue.accumulate ? 1 : 0;
  list.scalars = stage.take<float>(2 * int64_t{count});
  list.blas.a = arrays_for(list.a);
  list.blas.b = arrays_for(list.b);
  list.blas.d = arrays_for(list.d);
  list.blas.alphas = stage.take<const float*>(count);
  list.blas.betas = stage.take<const float*>(count);
  list.blas.count = count;
  void* workspace = stage.take<uint8_t>(cuda::kGroupedBlasWorkspaceBytes);
  stage.for_each(count, list);
  if (stage.runs()) multiply(stage.queue().stream, list.blas, workspace);
}

int64_t mean_rows(const Problem& product) {
  return ceil_div<int64_t>(product.groups.likely_rows(), product.groups.count);
}

// Read column-major, out = x w is out^T = w^T x^T.
void store_rows(Stage stage, const Problem& product, const Multiply& multiply) {
  const Epilogue& epilogue = product.epilogue;
  const Stored x = stored_rows(stage, product, product.a);
  const FillRows start{.groups = product.groups,
                       .out = product.out.matrix(),
                       .from = epilogue.bias,
                       .zero_fill = epilogue.zero_fill};
  if (epilogue.bias || epilogue.zero_fill) stage.for_each(start.items(), start);
  const int halves = product.second.b ? 2 : 1;
  const int64_t width = product.output_width() / halves;
  for (int half = 0; half < halves; ++half) {
    Stage briefly = stage;
    const Operand& w = half == 0 ? product.b : product.second.b;
    const bool is_quantized = w.quantized != nullptr;
    const ListGroups list{.a = is_quantized ? stored_mxfp8(briefly, w) : Stored{with_contiguous_rows(w.data)},
                          .b = x,
                          .d = {product.out.data.columns(half * width, width), true},
                          .blas = {.transpose_a = is_quantized ? w.transposed : is_column_major(w.data),
                                   .mean_rows = width,
                                   .mean_cols = mean_rows(product),
                                   .mean_depth = x.values.first.cols}};
    multiply_groups(briefly, product, list, multiply);
  }
}

// Read column-major, out = x^T y is out^T = y^T x. If out lies transposed, the two change places.
void store_groups(Stage stage, const Problem& product, const Multiply& multiply) {
  const bool swaps = is_column_major(product.out.data);
  const MatrixStack out = with_contiguous_rows(product.out.data);
  const ListGroups list{.a = stored_rows(stage, product, swaps ? product.a : product.b),
                        .b = stored_rows(stage, product, swaps ? product.b : product.a),
                        .d = {out},
                        .blas = {.transpose_b = true,
                                 .mean_rows = out.first.cols,
                                 .mean_cols = out.first.rows,
                                 .mean_depth = mean_rows(product)}};
  multiply_groups(stage, product, list, multiply);
}

}  // namespace

bool takes(const Problem& product) {
  if (product.kind == Kind::kBgrad || product.kind == Kind::kEpilogue) return false;
  // The parts of a longer sum would each be rounded.
  if (product.adapter || product.adds_second() || product.next != nullptr || product.last_out) return false;
  return product.groups.count > 0 && product.groups.rows > 0 && product.a.matrix().cols > 0 &&
         takes_operands(product) && takes_results(product);
}

void run(Stage stage, const Problem& product, const Multiply& multiply) {
  if (product.kind == Kind::kWgrad) return store_groups(stage, product, multiply);
  fallback::store_then_finish(stage, product, [&](const Stage& rest, const Problem& storing) {
    store_rows(rest, storing, multiply);
  });
}

bool attempt(const Stage& stage, const Problem& product, const Multiply& multiply) {
  try {
    return stage.perform_if_room([&](const Stage& room) { run(room, product, multiply); });
  } catch (const Error& error) {
    if (error.status() != TURNOUT_UNSUPPORTED) throw;
    return false;
  }
}

}  // namespace turnout::gemm::cublaslt
