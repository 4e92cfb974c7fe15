// A RowProduct with quantized operands takes the first of these ways that applies:
//
//   FP8       both operands are FP8 in blocks along the sum: their codes go to a ScaledRowProduct.
//   packed    few rows of bfloat16 on a GPU: the weights are widened in registers.
//   widened   codes times 8-bit scales, which bfloat16 holds exactly, go to scratch, the weights a batch of
//             groups at a time. Float32 scales become the `factors` of a plain product or, if they change
//             along the sum, those of a ScaledRowProduct. Beside float16 or float32, an operand is
//             dequantized to it.
#include <numeric>
#include <optional>

#include "core/settings.h"
#include "gemm/operands.h"
#include "gemm/packed/backend.h"
#include "gemm/quantized/products.h"
#include "gemm/quantized/steps.h"
#include "gemm/scaled.h"

namespace turnout::gemm {
namespace {

using quant::QuantizedTensor;

bool has_float_blocks(const quant::Format& format) {
  return format.has_float_scales() && !format.scales_whole_parts();
}

bool has_any_float_scale(const quant::Format& format) {
  return format.has_float_scales() || format.needs_part_amax();
}

StoredWeights given_weights(const Quantization& given) {
  const QuantizedTensor& w = *given.w;
  if (given.second_w != nullptr) return {w, *given.second_w, !given.input_gradient};
  if (given.recipe && given.input_gradient && w.col.present && !w.hadamard)
    return StoredWeights::from_columns(w);
  return {.first = w, .transposed = !given.input_gradient};
}

// How many consecutive stored rows share their float32 scales.
int64_t rows_per_scale(const StoredWeights& w) {
  const quant::Format& format = w.first.format;
  if (!has_any_float_scale(format)) return w.rows();
  if (has_float_blocks(format)) {
    if (format.blocking == quant::Blocking::kLine) return 1;
    return w.paired() ? std::gcd(w.first.rows, kScaleBlock) : kScaleBlock;
  }
  const auto run_of = [](const QuantizedTensor& half) {
    return half.rows / max_of<int64_t>(half.row.global.cols, 1);
  };
  return std::gcd(run_of(w.first), w.paired() ? run_of(w.second) : 0);
}

bool scales_change_along_sum(const StoredWeights& w) {
  return has_float_blocks(w.first.format) || (!w.transposed && rows_per_scale(w) < w.rows());
}

bool stays_packed(const Queue& queue, const GroupTable& groups, DType dtype, bool batch_invariant,
                  const Quantization& given) {
  const bool few_rows = groups.rows <= int64_t{packed::kFewRows} * groups.count;
  return queue.on_gpu && dtype == DType::kBFloat16 && given.w != nullptr && !given.recipe &&
         !given.input_gradient && (given.x == nullptr || !has_any_float_scale(given.x->format)) &&
         (few_rows || batch_invariant);
}

// The float32 scales of the weights, times the optional `factors` [groups].
Scales tabulate_weight_scales(Stage& stage, const StoredWeights& w, const float* factors, bool in_blocks) {
  int64_t run = rows_per_scale(w);
  if (in_blocks && run < w.rows() && run % kScaleBlock == 0) run = kScaleBlock;  // what the fast kernels take
  const int64_t runs = ceil_div(w.rows(), run);
  const int64_t blocks = has_float_blocks(w.first.format) ? ceil_div(w.first.cols, kScaleBlock) : 1;
  MatrixStack table{
      Matrix::packed(stage.take<float>(w.first.parts * runs * blocks), DType::kFloat32, runs, blocks),
      w.first.parts, runs * blocks};
  const TabulateWeightScales work{w.first, w.second, static_cast<int32_t>(run), factors, table};
  stage.for_each(work.items(), work);
  if (runs == 1) table.first.row_stride = 0;
  if (blocks == 1) table.first.col_stride = 0;
  const int32_t row_run = runs == 1 ? kScaleBlock : work.row_run;
  return w.transposed ? Scales{table, row_run, kScaleBlock}
                      : Scales{table.transposed(), kScaleBlock, row_run};
}

Scales tabulate_row_scales(Stage& stage, const QuantizedTensor& x, const int32_t* is_group) {
  const int64_t blocks = x.format.scales_whole_parts() ? 1 : ceil_div(x.cols, kScaleBlock);
  Matrix table = stage.take_matrix(DType::kFloat32, blocks, x.rows).transposed();
  const TabulateRowScales work{x, is_group, table};
  stage.for_each(work.items(), work);
  if (blocks == 1) table.col_stride = 0;
  return {.values = {table, 1, 0}};
}

ScaledRowProduct with_scales(const RowProduct& product, const Scales& x_scales, const Scales& w_scales) {
  return {product.groups, product.x,    x_scales,    product.w,
          w_scales,       product.bias, product.out, product.zero_fill};
}

// Calls `store` on a product that only stores its sums, and then runs the epilogue of `product` on them.
template <typename Store>
void store_then_finish(Stage stage, const RowProduct& product, Store&& store) {
  if (product.epilogue == Epilogue::kStore) return store(stage, product);
  const bool keeps_sums = product.epilogue == Epilogue::kActivate && product.preactivation;
  const int64_t width = sums_width(product);
  // Laid out like the pre-activations, so that training and inference get the same kernel.
  const DType dtype = product.x.dtype;
  const int64_t rows = product.groups.rows;
  const Matrix sums = keeps_sums
                          ? product.preactivation
                          : Matrix::packed(stage.take_matrix(dtype, rows, width).data, dtype, rows, width);
  store(stage, RowProduct{.groups = product.groups,
                          .x = product.x,
                          .w = product.w,
                          .bias = product.bias,
                          .out = sums,
                          .batch_invariant = product.batch_invariant});
  if (stage.runs()) run_epilogue(stage.queue(), product, sums);
}

void multiply_fp8(Stage stage, const RowProduct& product, const QuantizedTensor& x,
                  const QuantizedTensor& w) {
  const Scales x_scales = tabulate_row_scales(stage, x, nullptr);
  const Scales w_scales = tabulate_weight_scales(stage, {.first = w}, nullptr, true);
  store_then_finish(stage, product, [&](const Stage& inner, RowProduct storing) {
    storing.x = x.fp8_codes(false).first;
    storing.w = w.fp8_codes(false).transposed();
    inner.launch(with_scales(storing, x_scales, w_scales));
  });
}

// x as values, and what is left of its scales.
struct WidenedRows {
  Matrix values;
  float* factors = nullptr;  // [groups]
  Scales scales;
};

WidenedRows widen_rows(Stage& stage, const QuantizedTensor& x, const GroupTable& groups, DType dtype) {
  WidenedRows rows{stage.take_matrix(dtype, x.rows, x.cols)};
  quant::DequantizeJob job{.from = x, .out = {rows.values, 1, 0}, .zero_fill = !x.is_scratch};
  if (dtype == DType::kBFloat16 && has_any_float_scale(x.format)) {
    const MatchSplits match{x, groups, stage.take<int32_t>(x.parts), stage.take<float>(groups.count)};
    stage.for_each(match.items(), match);
    job.exact = true;
    job.exact_parts = match.is_group;
    if (has_float_blocks(x.format)) {
      rows.scales = tabulate_row_scales(stage, x, match.is_group);
    } else {
      rows.factors = match.factors;
    }
  }
  stage.launch(job);
  return rows;
}

// `w_scales` become `factors`, unless the product is `scaled`.
void launch_widened(const Stage& stage, RowProduct product, const Scales& x_scales, const Scales& w_scales,
                    bool scaled) {
  if (scaled) return stage.launch(with_scales(product, x_scales, w_scales));
  if (const MatrixStack& table = w_scales.values)
    product.factors = {table.first.data, table.count, table.stride, table.stride, 1, DType::kFloat32};
  stage.launch(product);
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
  tensor.bands = tensor.bands / tensor.parts * count;
  tensor.parts = count;
  return tensor;
}

// Calls body(product, first group) for each batch of groups, with its weights widened to x's type.
template <typename Body>
void for_each_batch(Stage stage, const RowProduct& product, const StoredWeights& w, Body&& body) {
  const DType dtype = product.x.dtype;
  const int32_t groups = product.groups.count;
  // MXFP8's column-wise copy lies as its transpose would, and the scratch must not depend on that.
  const int64_t size = round_up<int64_t>(w.rows(), 8) * round_up(w.first.cols, 8);
  const auto most =
      static_cast<int32_t>(clamp<int64_t>(settings().widened_bytes / (size * size_of(dtype)), 1, groups));
  const int32_t batches = ceil_div(groups, most);
  const BatchesOfGroups tables{product.groups, ceil_div(groups, batches), stage.take<GroupSummary>(batches),
                               stage.take<GroupSpan>(groups), stage.take<int32_t>(groups)};
  const Matrix scratch{stage.take_matrix(dtype, tables.batch_size, size).data,
                       w.rows(),
                       w.first.cols,
                       round_up(w.first.cols, 8),
                       1,
                       dtype};
  stage.for_each(groups, tables);
  for (int32_t first = 0; stage.runs() && first < groups; first += tables.batch_size) {
    const int32_t count = min_of(tables.batch_size, groups - first);
    for (int64_t row = 0; row < w.rows(); row += w.first.rows) {
      stage.launch(quant::DequantizeJob{.from = groups_of(row == 0 ? w.first : w.second, first, count),
                                        .columnwise = w.columnwise,
                                        .out = {scratch.row_range(row, w.first.rows), count, size},
                                        .wanted_parts = tables.sizes + first,
                                        .exact = dtype == DType::kBFloat16});
    }
    RowProduct batch = product;
    batch.groups = {tables.summaries + first / tables.batch_size, tables.spans + first, count,
                    product.groups.rows};
    batch.w = {w.transposed ? scratch.transposed() : scratch, count, size};
    batch.bias = product.bias.row_range(first, count);
    batch.zero_fill = product.zero_fill && first == 0;
    body(batch, first);
  }
}

void multiply_widened(Stage stage, const RowProduct& product, const WidenedRows& x,
                      const std::optional<StoredWeights>& w) {
  const bool exact = x.values.dtype == DType::kBFloat16;
  const bool scaled = x.scales.values || (exact && w && scales_change_along_sum(*w));
  Scales w_scales;
  if (exact && w && has_any_float_scale(w->first.format)) {
    w_scales = tabulate_weight_scales(stage, *w, x.factors, scaled);
  } else if (x.factors != nullptr) {
    w_scales.values = {{x.factors, 1, 1, 0, 0}, product.groups.count, 1};
  }
  const auto store = [&](const Stage& inner, RowProduct widened) {
    widened.x = x.values;
    if (!w) return launch_widened(inner, widened, x.scales, w_scales, scaled);
    for_each_batch(inner, widened, *w, [&](const RowProduct& batch, int32_t first) {
      Scales own = w_scales;
      own.values = groups_of(w_scales.values, first, batch.groups.count);
      launch_widened(inner, batch, x.scales, own, scaled);
    });
  };
  if (scaled || x.values.dtype != product.x.dtype) return store_then_finish(stage, product, store);
  store(stage, product);
}

// Quantized operands are not needed for sums of no terms.
void multiply_nothing(Stage stage, RowProduct product) {
  product.x = stage.take_matrix(product.x.dtype, product.groups.rows, 0);
  product.gather = false;
  const int64_t width = sums_width(product);
  product.w = stage.take_stack(product.x.dtype, product.groups.count, 0, width);
  product.second_w = {};
  stage.launch(product);
}

packed::Weights packed_weights(const Quantization& given) {
  return {*given.w, given.second_w != nullptr ? *given.second_w : QuantizedTensor{}};
}

// Whether the packed kernel is all that a product takes.
bool is_only_packed(const Queue& queue, const RowProduct& product, const Quantization& given) {
  const GroupTable& groups = product.groups;
  return given.x == nullptr && groups.rows > 0 && groups.count > 0 && product.x.cols > 0 &&
         output_width(product) > 0 &&
         stays_packed(queue, groups, product.x.dtype, product.batch_invariant, given);
}

template <typename... Arguments>
void multiply_packed(const Stage& stage, const Arguments&... arguments) {
  if (stage.runs()) stage.queue().run([] {}, [&] { packed::run(stage.queue().stream, arguments...); });
}

}  // namespace

bool can_gather(const Queue& queue, const GroupTable& groups, DType dtype, bool batch_invariant,
                const Quantization& quantization) {
  if (quantization.recipe) return false;
  return quantization.w == nullptr || dtype != DType::kBFloat16 ||
         stays_packed(queue, groups, dtype, batch_invariant, quantization) ||
         !scales_change_along_sum(given_weights(quantization));
}

void multiply(Stage stage, const RowProduct& product, const Quantization& quantization) {
  const Recipe& recipe = quantization.recipe;
  if (!quantization) return stage.launch(product);
  const GroupTable& groups = product.groups;
  if (groups.rows == 0 || output_width(product) == 0) return;
  if (groups.count == 0 || product.x.cols == 0) return multiply_nothing(stage, product);

  std::optional<StoredWeights> w;
  if (quantization.w != nullptr) {
    w = given_weights(quantization);
  } else if (recipe) {
    w = quantize_weights(stage, recipe, product.w, product.second_w, product.epilogue == Epilogue::kStore);
  }
  std::optional<QuantizedTensor> x;
  if (quantization.x != nullptr) {
    x = *quantization.x;
  } else if (recipe) {
    const Role role = quantization.input_gradient ? Role::kGradient : Role::kActivation;
    x = quantize_groups(stage, recipe, role, product.x, groups, false);
  }
  RowProduct joined = product;
  joined.second_w = {};
  if (x && w && x->format.has_float_scales() && w->first.format.has_float_scales() && w->transposed &&
      !w->paired())
    return multiply_fp8(stage, joined, *x, w->first);

  const WidenedRows rows =
      x ? widen_rows(stage, *x, groups, w ? DType::kBFloat16 : product.x.dtype) : WidenedRows{product.x};
  if (w && stays_packed(stage.queue(), groups, product.x.dtype, product.batch_invariant, quantization)) {
    joined.x = rows.values;
    return multiply_packed(stage, joined, packed_weights(quantization));
  }
  multiply_widened(stage, joined, rows, w);
}

void multiply(const Stage& stage, const RowProductChain& chain, const Quantization& first,
              const Quantization& second) {
  if (!first && !second) return stage.launch(chain);
  if (is_only_packed(stage.queue(), chain.first, first) &&
      is_only_packed(stage.queue(), chain.second, second))
    return multiply_packed(stage, chain, packed_weights(first), packed_weights(second));
  multiply(stage, chain.first, first);
  multiply(stage, chain.second, second);
}

}  // namespace turnout::gemm
