#include "gemm/quantizer.h"

#include <utility>

#include "gemm/cublaslt/verdict.h"
#include "gemm/fallback/fallback.h"
#include "gemm/fallback/steps.h"
#include "gemm/select.h"
#include "quant/descriptor.h"
#include "turnout/cards.h"

namespace turnout::gemm {
namespace {

using quant::kTileSide;
using quant::QuantizedTensor;

quant::Rounding rounding_of(const quant::RecipeDefinition& rules, const quant::Format& format, DType input) {
  return {
      .pow2 = rules.pow2, .on_overflow = quant::multiplier_on_overflow(format, input), .keeps_faults = true};
}

int checked_length(int64_t length) {
  require(length <= quant::kMaxLength, "a recipe needs lengths of at most 2^30, got ", length);
  return static_cast<int>(length);
}

// Gives the copy `count` arrays of scales, each for `rows` rows, and room for the amax of each part.
void take_scales(Stage& stage, QuantizedTensor& tensor, bool columnwise, int64_t count, int rows,
                 int more_blocks = 0) {
  const quant::Format& format = tensor.format;
  quant::Copy& copy = columnwise ? tensor.col : tensor.row;
  quant::ScaleGrid grid = quant::scale_grid(format, columnwise, rows, tensor.cols);
  grid.padded_inner += more_blocks;
  if (format.scales_whole_parts()) count = tensor.parts;
  // A product may read one part's squares while the next one's are written, so they share no line of L1.
  const int64_t size = format.has_float_scales() && format.blocking == quant::Blocking::kSquare
                           ? round_up<int64_t>(grid.size(), 32)
                           : grid.size();
  copy.present = true;
  copy.scales = {{stage.take<uint8_t>(count * size * format.scale_bytes()), grid.outer, grid.inner,
                  grid.inner_first ? 1 : grid.padded_inner, grid.inner_first ? grid.padded_outer : 1,
                  format.has_float_scales() ? DType::kFloat32 : DType::kUInt8},
                 count,
                 size};
  if (format.needs_part_amax())
    copy.global = Matrix::packed(stage.take<float>(tensor.parts), DType::kFloat32, tensor.parts, 1);
}

// Measuring and rounding in one kernel pays while L2 holds a part from one to the other. On an H100 that is
// up to 8 MiB, or half as much for the mean of splits, and never with the transform's many instructions.
uint32_t* take_counts(Stage& stage, const QuantizedTensor& tensor, int64_t rows_in_part) {
  const int64_t most_values = int64_t{tensor.is_split ? 2 : 4} << 20;
  const bool pays = !tensor.hadamard && rows_in_part * tensor.cols <= most_values;
  return tensor.format.needs_part_amax() && pays ? stage.take<uint32_t>(int64_t{tensor.parts} + 1) : nullptr;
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

// The scratch is that of [out, in] either way.
MatrixStack take_weight_codes(Stage& stage, const QuantizedTensor& weights, bool columnwise) {
  const auto [out, in] =
      columnwise ? std::pair(weights.cols, weights.rows) : std::pair(weights.rows, weights.cols);
  MatrixStack codes =
      stage.take_stack(DType::kUInt8, weights.parts, round_up(out, 16), weights.format.code_bytes(in));
  codes.first.rows = out;
  if (columnwise && !weights.format.transposes(true))
    codes.first = {codes.first.data, in, out, round_up(out, 16), 1, DType::kUInt8};
  return codes;
}

// Whether the halves of a pair, of this length where they meet, can be quantized in turn without being
// joined.
bool splits_between_blocks(const quant::Format& format, bool rounds, int64_t length) {
  const bool has_squares = format.has_float_scales() && format.blocking == quant::Blocking::kSquare;
  return (has_squares || (rounds && !format.needs_part_amax())) && length % format.block() == 0;
}

// Narrows a job to such a half. Codes and scales are [out, in] in either copy, and a dgrad's halves meet
// along `in`.
quant::QuantizeJob half_of(quant::QuantizeJob job, bool along_in, int64_t index) {
  QuantizedTensor& weights = job.out;
  const bool columnwise = weights.col.present;
  int& length = along_in == columnwise ? weights.rows : weights.cols;
  length /= 2;
  weights.bands = weights.parts * quant::pieces(weights.rows, kTileSide);
  const auto advance = [&](Matrix& matrix, bool along_rows, int64_t steps) {
    matrix = matrix.advanced(index * steps * (along_rows ? matrix.col_stride : matrix.row_stride));
  };
  if (job.rounds()) {
    advance((columnwise ? job.rounded_columns : job.rounded_rows).first, along_in != columnwise, length);
    return job;
  }
  quant::Copy& copy = columnwise ? weights.col : weights.row;
  advance(copy.codes.first, along_in, length);
  advance(copy.scales.first, along_in, length / kTileSide);
  return job;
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

// Has the job write that copy.
void add_copy(quant::QuantizeJob& job, const RowsCopy& copy) {
  const bool columnwise = copy.tensor.col.present;
  (columnwise ? job.out.col : job.out.row) = copy.tensor.copy(columnwise);
  (columnwise ? job.rounded_columns : job.rounded_rows) = copy.rounded;
  job.out.hadamard |= copy.tensor.hadamard;
}

}  // namespace

Operand RowsCopy::operand() const {
  return {
      .data = rounded ? rounded : MatrixStack{{.rows = tensor.rows, .cols = tensor.cols, .dtype = dtype}, 1},
      .quantized = &tensor,
      .columnwise = tensor.col.present};
}

Quantizer::Quantizer(const Stage& stage, const Recipe& recipe, const Problem& product, bool rounds)
    : stage_(stage),
      product_(product),
      rules_(recipe.rules.value_or(quant::kRecipes[0])),
      seed_(recipe.seed),
      rounds_(rounds) {
  const bool has_results = product.kind == Kind::kWgrad
                               ? product.b.matrix().cols > 0
                               : product.groups.rows > 0 && product.output_width() > 0;
  product_.by_recipe = recipe && has_results && product.groups.count > 0 && product.a.matrix().cols > 0;
}

bool Quantizer::rounds(DType values) const {
  return rounds_ && values == DType::kBFloat16 && !rules_.rows.has_float_scales();
}

quant::Format Quantizer::format_of_rows(bool is_gradient) const {
  quant::Format format = rules_.rows;
  format.e5m2 = is_gradient && rules_.e5m2_gradients;
  return format;
}

// Whether `a` is rounded before it is gathered. No scale of it may depend on a row's group.
bool Quantizer::rounds_tokens() const {
  const Operand& a = product_.a;
  return product_.kind != Kind::kWgrad && a.gathered && rounds(a.dtype()) && !rules_.rows.needs_part_amax() &&
         a.matrix().rows < product_.groups.likely_rows();
}

// Whether the product then gathers those, as it would any plain values.
bool Quantizer::gathers_tokens() const {
  Problem plain = product_;
  plain.by_recipe = false;
  plain.b.quantized = plain.second.b.quantized = nullptr;
  return rounds_tokens() && fallback::can_gather(product_) && gathers_in_loader(stage_.queue(), plain);
}

void Quantizer::round_tokens(bool is_gradient, const int32_t* positions) {
  const Matrix tokens = product_.a.matrix();
  const bool gathers = gathers_tokens();
  const Operand rounded = Operand::rows(
      stage_.take_matrix(DType::kBFloat16, gathers ? tokens.rows : product_.groups.rows, tokens.cols),
      gathers);
  QuantizedTensor out{.format = format_of_rows(is_gradient),
                      .rows = checked_length(tokens.rows),
                      .cols = checked_length(tokens.cols),
                      .row = {.present = true}};
  out.bands = quant::pieces(out.rows, kTileSide);
  stage_.launch(quant::QuantizeJob{.x = product_.a.data,
                                   .out = out,
                                   .rounding = rounding_of(rules_, out.format, tokens.dtype),
                                   .k = product_.slots.k,
                                   .positions = gathers ? nullptr : positions,
                                   .rounded_rows = rounded.data});
  product_.a = rounded;
}

RowsCopy Quantizer::take_copy(const Operand& operand, bool is_gradient, bool columnwise) {
  QuantizedTensor out{.format = format_of_rows(is_gradient),
                      .hadamard = columnwise && rules_.hadamard,
                      .is_split = true,
                      .is_scratch = true,
                      .parts = product_.groups.count,
                      .rows = checked_length(operand.gathered ? product_.groups.rows : operand.matrix().rows),
                      .cols = checked_length(operand.matrix().cols)};
  out.offsets = stage_.take<int32_t>(2 * (int64_t{out.parts} + 1));
  out.bands = quant::bands_for(out.rows, out.parts);
  MatrixStack rounded;
  if (rounds(operand.dtype())) {
    const int64_t rows = out.hadamard ? int64_t{kTileSide} * out.bands : out.rows;
    rounded = {stage_.take_matrix(DType::kBFloat16, rows, out.cols), 1, 0};
  } else {
    (columnwise ? out.col : out.row).codes = take_split_codes(stage_, out, columnwise);
  }
  take_scales(stage_, out, columnwise, out.bands, kTileSide);
  return {out, rounded, operand.dtype()};
}

// A dgrad that gathers the rounded tokens has no copy to make.
std::optional<RowsCopy> Quantizer::take_other_copy() {
  if (!product_.by_recipe || product_.groups.rows == 0 || gathers_tokens()) return {};
  return take_copy(gradient_of(product_), true, product_.kind != Kind::kWgrad);
}

Quantizer& Quantizer::rows(Operand& operand, bool is_gradient, const int32_t* positions,
                           const std::optional<RowsCopy>& other) {
  if (!product_.by_recipe || operand.quantized != nullptr) return *this;
  if (!other && rounds_tokens()) {
    round_tokens(is_gradient, positions);
    return *this;
  }
  const GroupTable& groups = product_.groups;
  RowsCopy own = take_copy(operand, is_gradient, product_.kind == Kind::kWgrad);
  if (other) own.tensor.offsets = other->tensor.offsets;  // which stay for longer
  quant::QuantizeJob job{.x = operand.data,
                         .out = own.tensor,
                         .rounding = rounding_of(rules_, own.tensor.format, operand.dtype()),
                         .part_of_band = stage_.take<quant::Part>(own.tensor.bands),
                         .order = operand.gathered ? product_.slots.order : nullptr,
                         .k = product_.slots.k};
  job.rounding.stochastic = is_gradient && rules_.stochastic_gradients;
  job.rounding.seed = seed_;
  add_copy(job, own);
  if (other) add_copy(job, *other);
  const int64_t tokens = operand.matrix().rows;
  if (operand.gathered && job.out.format.needs_part_amax() && !job.out.hadamard &&
      2 * tokens <= groups.likely_rows())
    job.token_amaxes = stage_.take<uint32_t>(tokens);
  if (job.rounds() && !operand.gathered)
    job.measured_tiles = take_counts(stage_, job.out, groups.likely_rows() / groups.count);
  stage_.for_each(groups.count, SplitsOfGroups{groups, job.out.offsets, job.out.first_bands()});
  stage_.launch(job);
  operand = own.operand();
  operand.quantized = &copies_.emplace_back(own.tensor);
  return *this;
}

// The column-wise copy of [in, out]. Where its codes are transposed, it is the row-wise one of [out, in].
void Quantizer::read_columns(const QuantizedTensor& weights) {
  QuantizedTensor& copy = copies_.emplace_back(weights);
  product_.b.quantized = &copy;
  product_.b.transposed = copy.format.transposes(true);
  product_.b.columnwise = !product_.b.transposed;
  if (product_.b.columnwise) return;
  std::swap(copy.rows, copy.cols);
  copy.row = std::exchange(copy.col, {});
  copy.bands = checked_length(int64_t{copy.parts} * quant::pieces(copy.rows, kTileSide));
}

Quantizer& Quantizer::weights(std::optional<quant::QuantizeJob>* left) {
  if (!product_.by_recipe) return *this;
  const bool is_dgrad = product_.kind == Kind::kDgrad;
  if (const QuantizedTensor* given = product_.b.quantized) {
    if (is_dgrad && given->col.present && !given->hadamard && !product_.second.b) read_columns(*given);
    return *this;
  }
  const MatrixStack w = product_.b.data;
  const MatrixStack up = std::exchange(product_.second.b, {}).data;
  const quant::Format& format = rules_.weights;
  const int in = checked_length(w.first.rows * (up && is_dgrad ? 2 : 1));
  const int out = checked_length(w.first.cols * (up && !is_dgrad ? 2 : 1));
  // The quantizer reads rows, so the stride order picks the copy. It must not change the size of the scratch.
  const bool columnwise = w.first.row_stride > w.first.col_stride;
  QuantizedTensor stored{.format = format,
                         .parts = static_cast<int>(w.count),
                         .rows = columnwise ? in : out,
                         .cols = columnwise ? out : in};
  checked_length(w.count * quant::pieces(max_of(in, out), kTileSide));
  stored.bands = stored.parts * quant::pieces(stored.rows, kTileSide);
  MatrixStack rounded;
  if (rounds(w.first.dtype)) {
    const int64_t size = round_up<int64_t>(in, 8) * round_up(out, 8);
    rounded = {{stage_.take<BFloat16>(w.count * size), stored.rows, stored.cols, round_up(stored.cols, 8), 1,
                DType::kBFloat16},
               w.count,
               size};
    stored.is_scratch = true;
  } else {
    (columnwise ? stored.col : stored.row).codes = take_weight_codes(stage_, stored, columnwise);
  }
  // The quantizer pads each row of a half's scales, by fewer than four.
  const bool in_turn =
      up && splits_between_blocks(format, rounds(w.first.dtype), is_dgrad ? w.first.rows : w.first.cols);
  take_scales(stage_, stored, columnwise, w.count, stored.rows, in_turn ? 4 : 0);

  quant::QuantizeJob whole{.out = stored,
                           .rounding = rounding_of(rules_, format, w.first.dtype),
                           .measured_tiles = rounded ? take_counts(stage_, stored, stored.rows) : nullptr};
  (columnwise ? whole.rounded_columns : whole.rounded_rows) = rounded;
  const auto quantize = [&](const MatrixStack& values, quant::QuantizeJob job) {
    job.x = columnwise ? values : values.transposed();
    if (left == nullptr || up) return stage_.launch(job);
    *left = job;
  };
  if (in_turn) {
    quantize(w, half_of(whole, is_dgrad, 0));
    quantize(up, half_of(whole, is_dgrad, 1));
  } else {
    Stage briefly = stage_;
    quantize(up ? join(briefly, w, up, is_dgrad) : w, whole);
  }
  product_.b = {.data = {{.rows = in, .cols = out, .dtype = w.first.dtype}, w.count}, .transposed = true};
  if (rounded) product_.b.data = columnwise ? rounded : rounded.transposed();
  if (columnwise) {
    read_columns(stored);
  } else {
    product_.b.quantized = &copies_.emplace_back(stored);
  }
  return *this;
}

void Multiplier::perform(const Stage& stage, const Recipe& recipe, const int32_t* positions,
                         const Sequence& sequence) {
  const auto multiply = [&](bool rounds) {
    Multiplier multiplier(recipe, positions, rounds);
    sequence(stage, multiplier);
  };
  // Blackwell multiplies MXFP8's codes, and the scratch must serve any card.
  const bool may_need_codes =
      stage.queue().on_gpu && recipe.rules && recipe.rules->rows.family == quant::Family::kMxFp8;
  if (may_need_codes && !stage.runs()) multiply(false);
  multiply(!may_need_codes || !stage.runs() ||
           (cublaslt::possible_paths() & TURNOUT_PATH_GROUPED_MXFP8) == 0);
}

void Multiplier::run(Stage& stage, Problem product, bool shares) {
  if (!recipe_) return gemm::run(stage, product);
  const std::optional<RowsCopy> ready = std::exchange(waiting_, {});
  if (ready) gradient_of(product) = ready->operand();
  Quantizer quantizer(stage, recipe_, product, rounds_);
  if (shares) waiting_ = quantizer.take_other_copy();
  stage = quantizer.stage();
  product.kind == Kind::kWgrad ? quantizer.activations(positions_) : quantizer.weights();
  product.kind == Kind::kFprop ? quantizer.activations(positions_)
                               : quantizer.gradients(positions_, waiting_);
  quantizer.multiply(gemm::run);
}

}  // namespace turnout::gemm
