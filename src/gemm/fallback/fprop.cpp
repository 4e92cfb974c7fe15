// An fprop or a dgrad is rewritten by the first of these that applies:
//
//   in turn       a product and its `next` run one after the other.
//   FP8           both operands are FP8 in blocks along the sum: their codes go on, with tables of scales.
//   dequantized   codes times 8-bit scales, which bfloat16 holds exactly, go to scratch, the weights a batch
//                 of groups at a time. Float32 scales go on beside them. Beside float16 or float32, and in
//                 INT4, an operand is dequantized to the rows' type.
//   two passes    the product only stores, and its epilogue follows.
#include <numeric>

#include "gemm/fallback/fallback.h"
#include "gemm/fallback/steps.h"
#include "gemm/quantizer.h"
#include "gemm/select.h"

namespace turnout::gemm::fallback {
namespace {

using quant::QuantizedTensor;

bool has_any_float_scale(const quant::Format& format) {
  return format.has_float_scales() || format.needs_part_amax();
}

// The up weight of a quantized pair, whose rows follow the gate's, or a tensor without copies.
QuantizedTensor paired_weight(const Problem& product) {
  return product.second.b.quantized != nullptr ? *product.second.b.quantized : QuantizedTensor{};
}

int64_t stored_rows(const Problem& product) {
  return int64_t{product.b.quantized->rows} * (product.second.b.quantized != nullptr ? 2 : 1);
}

// How many consecutive stored rows of the weights share their float32 scales.
int64_t rows_per_scale(const Problem& product) {
  const QuantizedTensor& w = *product.b.quantized;
  const QuantizedTensor* up = product.second.b.quantized;
  if (!has_any_float_scale(w.format)) return stored_rows(product);
  if (w.format.has_float_scales() && !w.format.scales_whole_parts()) {
    if (w.format.blocking != quant::Blocking::kSquare) return 1;
    return up != nullptr ? std::gcd(w.rows, kScaleBlock) : kScaleBlock;
  }
  const auto run_of = [](const QuantizedTensor& half) {
    return half.rows / max_of<int64_t>(half.row.global.cols, 1);
  };
  return std::gcd(run_of(w), up != nullptr ? run_of(*up) : 0);
}

bool has_float_scales_along_sum(const Problem& product) {
  return product.b.quantized->format.has_float_blocks() ||
         (!product.b.transposed && rows_per_scale(product) < stored_rows(product));
}

// Whether the weights' float32 scales go on beside their values, rather than being applied before those are
// rounded. In a dgrad, a scale for each row would change with every term of the sum. And a main loop that
// scales its steps has no place for an adapter's.
bool keeps_float_scales(const Problem& product) {
  const QuantizedTensor* w = product.b.quantized;
  return w != nullptr && product.a.dtype() == DType::kBFloat16 && has_any_float_scale(w->format) &&
         (w->format.blocking != quant::Blocking::kRow || product.b.transposed) &&
         !(product.adapter && has_float_scales_along_sum(product));
}

// Whether dequantizing the weights leaves scales that change along the sum.
bool leaves_scaled_steps(const Problem& product) {
  return keeps_float_scales(product) && has_float_scales_along_sum(product);
}

// The float32 scales of the weights, times the optional `factors` [groups].
Scales tabulate_weight_scales(Stage& stage, const Problem& product, const float* factors, bool in_blocks) {
  const QuantizedTensor& w = *product.b.quantized;
  const int64_t rows = stored_rows(product);
  int64_t run = rows_per_scale(product);
  if (in_blocks && run < rows && run % kScaleBlock == 0) run = kScaleBlock;  // what the fast kernels take
  const int64_t runs = ceil_div(rows, run);
  const int64_t blocks = w.format.has_float_blocks() ? ceil_div(w.cols, kScaleBlock) : 1;
  MatrixStack table{Matrix::packed(stage.take<float>(w.parts * runs * blocks), DType::kFloat32, runs, blocks),
                    w.parts, runs * blocks};
  const TabulateWeightScales work{w, paired_weight(product), static_cast<int32_t>(run), factors, table};
  stage.for_each(work.items(), work);
  if (runs == 1) table.first.row_stride = 0;
  if (blocks == 1) table.first.col_stride = 0;
  const int32_t row_run = runs == 1 ? kScaleBlock : work.row_run;
  Scales scales = product.b.transposed ? Scales{table, row_run, kScaleBlock}
                                       : Scales{table.transposed(), kScaleBlock, row_run};
  if (!in_blocks) scales.depth_run = kUnbounded;
  return scales;
}

Scales tabulate_row_scales(Stage& stage, const QuantizedTensor& x, const int32_t* is_group) {
  const int64_t blocks = x.format.scales_whole_parts() ? 1 : ceil_div(x.cols, kScaleBlock);
  Matrix table = stage.take_matrix(DType::kFloat32, blocks, x.rows).transposed();
  const TabulateRowScales work{x, is_group, table};
  stage.for_each(work.items(), work);
  if (blocks == 1) table.col_stride = 0;
  return {.values = {table, 1, 0}};
}

void multiply_fp8(Stage stage, Problem product) {
  const QuantizedTensor& x = *product.a.quantized;
  product.a = Operand::rows(x.fp8_codes(false).first);
  product.a.scales = tabulate_row_scales(stage, x, nullptr);
  product.b = {product.b.quantized->fp8_codes(false).transposed(),
               tabulate_weight_scales(stage, product, nullptr, true)};
  gemm::run(stage, product);
}

// Replaces `a` with its values and any scales along the sum. Returns what is left: a factor for each group,
// or none.
float* dequantize_rows(Stage& stage, Problem& product) {
  const QuantizedTensor& x = *product.a.quantized;
  const DType dtype = product.b.quantized != nullptr ? DType::kBFloat16 : product.a.dtype();
  const bool rounded = is_rounded(product.a);
  product.a = Operand::rows(rounded ? product.a.matrix() : stage.take_matrix(dtype, x.rows, x.cols));
  quant::DequantizeJob job{.from = x, .out = product.a.data, .zero_fill = !x.is_scratch};
  float* factors = nullptr;
  if (dtype == DType::kBFloat16 && has_any_float_scale(x.format)) {
    const MatchSplits match{x, product.groups, stage.take<int32_t>(x.parts),
                            stage.take<float>(product.groups.count)};
    stage.for_each(match.items(), match);
    job.exact = true;
    job.exact_parts = match.is_group;
    if (x.format.has_float_blocks()) {
      product.a.scales = tabulate_row_scales(stage, x, match.is_group);
    } else {
      factors = match.factors;
    }
  }
  if (!rounded) stage.launch(job);
  return factors;
}

MatrixStack groups_of(const MatrixStack& stack, int64_t first, int64_t count) {
  return stack ? MatrixStack{stack[first], count, stack.stride} : stack;
}

QuantizedTensor groups_of(QuantizedTensor tensor, int32_t first, int32_t count) {
  for (quant::Copy* copy : {&tensor.row, &tensor.col}) {
    copy->codes = groups_of(copy->codes, first, count);
    copy->scales = groups_of(copy->scales, first, count);
    copy->global = copy->global.row_range(first, count);
  }
  tensor.zero_points = groups_of(tensor.zero_points, first, count);
  tensor.bands = tensor.bands / tensor.parts * count;
  tensor.parts = count;
  return tensor;
}

// Runs a product for each batch of groups, with its weights dequantized to a's type and b's scales beside
// them.
void multiply_in_batches(Stage stage, const Problem& product) {
  const QuantizedTensor& w = *product.b.quantized;
  const int64_t rows = stored_rows(product);
  const DType dtype = product.a.dtype();
  const int32_t groups = product.groups.count;
  // MXFP8's column-wise copy lies as its transpose would, and the scratch must not depend on that.
  const int64_t size = round_up<int64_t>(rows, 8) * round_up(w.cols, 8);
  const auto most = static_cast<int32_t>(
      clamp<int64_t>(dequantized_bytes(stage.queue(), product) / (size * size_of(dtype)), 1, groups));
  const int32_t batches = ceil_div(groups, most);
  const BatchesOfGroups tables{product.groups, ceil_div(groups, batches), stage.take<GroupSummary>(batches),
                               stage.take<GroupSpan>(groups), stage.take<int32_t>(groups)};
  const Matrix scratch{
      stage.take_matrix(dtype, tables.batch_size, size).data, rows, w.cols, round_up(w.cols, 8), 1, dtype};
  stage.for_each(groups, tables);
  Problem batch = product;
  if (product.second.b.quantized != nullptr) batch.second = {};
  // A rehearsal needs only the first batch, which is the largest.
  for (int32_t first = 0; first < (stage.runs() ? groups : 1); first += tables.batch_size) {
    const int32_t count = min_of(tables.batch_size, groups - first);
    for (int64_t row = 0; row < rows; row += w.rows) {
      stage.launch(
          quant::DequantizeJob{.from = groups_of(row == 0 ? w : *product.second.b.quantized, first, count),
                               .columnwise = product.b.columnwise,
                               .out = {scratch.row_range(row, w.rows), count, size},
                               .wanted_parts = tables.sizes + first,
                               .exact = keeps_float_scales(product)});
    }
    batch.groups = {tables.summaries + first / tables.batch_size, tables.spans + first, count,
                    product.groups.rows};
    batch.b = {{product.b.transposed ? scratch.transposed() : scratch, count, size}, product.b.scales};
    batch.b.scales.values = groups_of(product.b.scales.values, first, count);
    batch.adapter.b.data = groups_of(product.adapter.b.data, first, count);
    batch.epilogue.bias = product.epilogue.bias.row_range(first, count);
    batch.epilogue.zero_fill = product.epilogue.zero_fill && first == 0;
    gemm::run(stage, batch);
  }
}

void multiply_dequantized(Stage stage, Problem product) {
  const float* factors = nullptr;
  if (product.a.quantized != nullptr) {
    factors = dequantize_rows(stage, product);
    if (factors == nullptr && !product.a.scales) return gemm::run(stage, product);
  }
  const bool scaled = product.a.scales || leaves_scaled_steps(product);
  if (keeps_float_scales(product)) {
    product.b.scales = tabulate_weight_scales(stage, product, factors, scaled);
  } else if (factors != nullptr) {
    product.b.scales = group_factors(factors, product.groups.count);
  }
  if (is_rounded(product.b)) product.b = {product.b.data, product.b.scales};
  if (product.b.quantized == nullptr) return gemm::run(stage, product);
  if (!scaled && product.a.dtype() == product.activation_type()) return multiply_in_batches(stage, product);
  store_then_finish(stage, product, multiply_in_batches);
}

// Quantized operands are not needed for sums of no terms.
void multiply_nothing(Stage stage, Problem product) {
  const DType dtype = product.a.dtype();
  product.a = Operand::rows(stage.take_matrix(dtype, product.groups.rows, 0));
  product.b = {stage.take_stack(dtype, product.groups.count, 0, product.product_width())};
  product.second = {};
  gemm::run(stage, product);
}

}  // namespace

void store_then_finish(Stage stage, const Problem& product, const Store& store) {
  const Epilogue& epilogue = product.epilogue;
  if (product.only_stores()) return store(stage, product);
  const int64_t width = product.product_width();
  const DType dtype = product.activation_type();
  const int64_t rows = product.groups.rows;
  const bool kept = epilogue.finish == Finish::kActivate && epilogue.preactivation;
  Matrix stored = kept ? epilogue.preactivation : product.out.matrix();
  // Laid out like the pre-activations, so that training and inference get the same kernel.
  if (!kept && !product.weighs_results())
    stored = Matrix::packed(stage.take_matrix(dtype, rows, width).data, dtype, rows, width);
  Problem storing = product;
  storing.slots.weights = {};
  storing.out = Operand::rows(stored);
  storing.epilogue = {.bias = epilogue.bias, .zero_fill = epilogue.zero_fill};
  store(stage, storing);
  Problem pass{Kind::kEpilogue, product.groups, product.slots, storing.out};
  pass.out = product.out;
  pass.epilogue = epilogue;
  pass.epilogue.bias = {};
  pass.epilogue.zero_fill = false;
  if (kept) pass.epilogue.preactivation = {};
  gemm::run(stage, pass);
}

bool can_gather(const Problem& product) { return !leaves_scaled_steps(product); }

void run_fprop_or_dgrad(Stage stage, const Problem& product) {
  if (product.next != nullptr) {
    Problem first = product;
    first.next = nullptr;
    gemm::run(stage, first);
    return gemm::run(stage, *product.next);
  }
  if (!product.has_quantized_operand()) {
    if (product.only_stores()) fail(TURNOUT_INTERNAL_ERROR, "no backend takes this product");
    return store_then_finish(stage, product, gemm::run);
  }
  if (product.groups.count == 0 || product.a.matrix().cols == 0) return multiply_nothing(stage, product);
  if (product.rounds_rows) fail(TURNOUT_INTERNAL_ERROR, "no backend rounds these rows");
  const auto is_fp8 = [](const Operand& operand) {
    return operand.quantized != nullptr && operand.quantized->format.has_float_scales();
  };
  if (is_fp8(product.a) && is_fp8(product.b) && product.b.transposed && !product.second.b)
    return multiply_fp8(stage, product);
  multiply_dequantized(stage, product);
}

}  // namespace turnout::gemm::fallback
