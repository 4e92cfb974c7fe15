#include "gemm/quantized/recipe.h"

#include <utility>

#include "gemm/quantized/steps.h"
#include "quant/descriptor.h"

namespace turnout::gemm {
namespace {

using quant::Blocking;
using quant::Family;
using quant::kTileSide;
using quant::QuantizedTensor;

quant::Format format_of(const Recipe& recipe, Role role) {
  const Blocking blocks = role == Role::kWeight ? Blocking::kSquare : Blocking::kLine;
  switch (recipe.kind) {
    case TURNOUT_RECIPE_NVFP4: return {Family::kNvFp4, blocks};
    case TURNOUT_RECIPE_FP8: return {Family::kFp8, Blocking::kPart, role == Role::kGradient};
    case TURNOUT_RECIPE_FP8_BLOCK: return {Family::kFp8, blocks};
    default: return {Family::kMxFp8, Blocking::kLine};
  }
}

quant::Rounding rounding_of(const Recipe& recipe, Role role, DType input) {
  return {.pow2 = recipe.kind == TURNOUT_RECIPE_FP8_BLOCK,
          .stochastic = recipe.kind == TURNOUT_RECIPE_NVFP4 && role == Role::kGradient,
          .on_overflow = quant::multiplier_on_overflow(format_of(recipe, role), input),
          .seed = recipe.seed,
          .keeps_faults = true};
}

int checked_length(int64_t length) {
  require(length <= quant::kMaxLength, "a recipe needs lengths of at most 2^30, got ", length);
  return static_cast<int>(length);
}

// Gives the copy `count` arrays of scales, each for `rows` rows, and room for the amax of each part.
void take_scales(Stage& stage, QuantizedTensor& tensor, bool columnwise, int64_t count, int rows) {
  const quant::Format& format = tensor.format;
  quant::Copy& copy = columnwise ? tensor.col : tensor.row;
  const quant::ScaleGrid grid = quant::scale_grid(format, columnwise, rows, tensor.cols);
  if (format.scales_whole_parts()) count = tensor.parts;
  copy.present = true;
  copy.scales = {{stage.take<uint8_t>(count * grid.size() * format.scale_bytes()), grid.outer, grid.inner,
                  grid.inner_first ? 1 : grid.padded_inner, grid.inner_first ? grid.padded_outer : 1,
                  format.has_float_scales() ? DType::kFloat32 : DType::kUInt8},
                 count,
                 grid.size()};
  if (format.needs_part_amax())
    copy.global = Matrix::packed(stage.take<float>(tensor.parts), DType::kFloat32, tensor.parts, 1);
}

MatrixStack take_split_codes(Stage& stage, const QuantizedTensor& tensor, bool columnwise) {
  const quant::Format& format = tensor.format;
  if (!format.transposes(columnwise))
    return {stage.take_matrix(DType::kUInt8, tensor.rows, format.code_bytes(tensor.cols)), 1, 0};
  if (!format.has_float_scales())
    return stage.take_stack(DType::kUInt8, tensor.bands, tensor.cols, format.code_bytes(kTileSide));
  return {stage.take_matrix(DType::kUInt8, tensor.cols, int64_t{kTileSide} * tensor.bands), tensor.bands,
          kTileSide};
}

// Two stacks side by side or one above the other, in the stride order of the first.
MatrixStack join(Stage& stage, const MatrixStack& first, const MatrixStack& second, bool above) {
  const Matrix& half = first.first;
  if (half.row_stride < half.col_stride)
    return join(stage, first.transposed(), second.transposed(), !above).transposed();
  const int64_t size = 2 * half.rows * half.cols;
  const MatrixStack joined{
      Matrix::packed(stage.take<uint8_t>(first.count * size * size_of(half.dtype)), half.dtype,
                     half.rows * (above ? 2 : 1), half.cols * (above ? 1 : 2)),
      first.count, size};
  MatrixStack rest = joined;
  rest.first = joined.first.advanced(above ? size / 2 : half.cols);
  for (const CopyStack& copy : {CopyStack{first, joined}, CopyStack{second, rest}})
    stage.for_each(copy.items(), copy);
  return joined;
}

}  // namespace

StoredWeights StoredWeights::from_columns(const QuantizedTensor& tensor) {
  if (!tensor.format.transposes(true)) return {.first = tensor, .transposed = false, .columnwise = true};
  QuantizedTensor turned = tensor;
  std::swap(turned.rows, turned.cols);
  turned.row = std::exchange(turned.col, {});
  turned.bands = checked_length(int64_t{turned.parts} * quant::pieces(turned.rows, kTileSide));
  return {.first = turned};
}

QuantizedTensor quantize_groups(Stage& stage, const Recipe& recipe, Role role, const Matrix& rows,
                                const GroupTable& groups, bool columnwise) {
  QuantizedTensor out{.format = format_of(recipe, role),
                      .hadamard = columnwise && recipe.kind == TURNOUT_RECIPE_NVFP4,
                      .is_split = true,
                      .is_scratch = true,
                      .parts = groups.count,
                      .rows = checked_length(rows.rows),
                      .cols = checked_length(rows.cols),
                      .offsets = stage.take<int32_t>(2 * (int64_t{groups.count} + 1))};
  out.bands = quant::slots_for(out.rows, out.parts);
  (columnwise ? out.col : out.row).codes = take_split_codes(stage, out, columnwise);
  take_scales(stage, out, columnwise, out.bands, kTileSide);
  stage.for_each(groups.count, SplitsOfGroups{groups, out.offsets, out.first_slots()});
  stage.launch(quant::QuantizeJob{.x = {rows, 1, 0},
                                  .out = out,
                                  .rounding = rounding_of(recipe, role, rows.dtype),
                                  .part_of_band = stage.take<quant::Part>(out.bands)});
  return out;
}

StoredWeights quantize_weights(Stage& stage, const Recipe& recipe, const MatrixStack& w,
                               const MatrixStack& second, bool continues_in) {
  const quant::Format format = format_of(recipe, Role::kWeight);
  const int in = checked_length(w.first.rows * (second && continues_in ? 2 : 1));
  const int out = checked_length(w.first.cols * (second && !continues_in ? 2 : 1));
  // The quantizer reads rows, so the stride order picks the copy. It must not change the size of the scratch.
  const bool columnwise = w.first.row_stride > w.first.col_stride;
  QuantizedTensor stored{.format = format,
                         .parts = static_cast<int>(w.count),
                         .rows = columnwise ? in : out,
                         .cols = columnwise ? out : in};
  checked_length(w.count * quant::pieces(max_of(in, out), kTileSide));
  stored.bands = stored.parts * quant::pieces(stored.rows, kTileSide);
  MatrixStack codes = stage.take_stack(DType::kUInt8, w.count, round_up(out, 16), format.code_bytes(in));
  codes.first.rows = out;
  if (columnwise && !format.transposes(true))
    codes.first = {codes.first.data, in, out, round_up(out, 16), 1, DType::kUInt8};
  (columnwise ? stored.col : stored.row).codes = codes;
  take_scales(stage, stored, columnwise, w.count, stored.rows);

  Stage briefly = stage;
  const MatrixStack values = second ? join(briefly, w, second, continues_in) : w;
  briefly.launch(quant::QuantizeJob{.x = columnwise ? values : values.transposed(),
                                    .out = stored,
                                    .rounding = rounding_of(recipe, Role::kWeight, w.first.dtype)});
  return columnwise ? StoredWeights::from_columns(stored) : StoredWeights{.first = stored};
}

}  // namespace turnout::gemm
