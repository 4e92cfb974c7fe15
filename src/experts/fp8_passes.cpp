// The products are those of passes.cpp. Tokens and their gradients are quantized once along their rows, and
// the epilogues quantize A, s A and dH in the same way and keep H in 8 bits. FP8 tensor cores cannot
// transpose, so each wgrad takes column-wise copies: of the tokens as they are, and of the others from their
// row-wise copies, which scales that are powers of two make exact.
#include "experts/fp8_passes.h"

#include "experts/fp8_rows.h"
#include "experts/products.h"
#include "gemm/quantized_beside.h"
#include "gemm/quantizing_epilogue.h"
#include "gemm/select.h"

namespace turnout::experts::fp8 {
namespace {

using gemm::Finish;
using gemm::Kind;
using gemm::Operand;
using gemm::Problem;

constexpr DType kValues = DType::kFloat8E4M3;

DType gradients_type(const Layer& layer) {
  return layer.recipe.rules && layer.recipe.rules->e5m2_gradients ? DType::kFloat8E5M2 : kValues;
}

// The codes in one of the caller's two buffers.
Matrix codes_in(const Tensor& buffer, const Layer& layer, DType dtype) {
  return Matrix::packed(buffer.data(), dtype, layer.rows(), layer.preactivation_width());
}

// A sorted copy of x times the routing weights.
Operand weighted_inputs(Stage& stage, const Layer& layer, const SortedRows& sorted) {
  return sorted.copy(stage, sorted.tokens(layer.x.matrix()),
                     take_rows(stage, DType::kBFloat16, layer.rows(), layer.hidden_size()), true);
}

// Runs an fprop or a dgrad once give_rows(stage, product) has given it its `a`.
template <typename GiveRows>
void multiply(const Stage& stage, const Layer& layer, Problem product, GiveRows&& give_rows) {
  if (layer.rows() == 0) return;
  product.a.data.first.cols = product.b.matrix().rows * (product.adds_second() ? 2 : 1);
  const MatrixStack weights = product.b.data;
  std::optional<quant::QuantizeJob> job;
  gemm::Quantizer quantizer(stage, layer.recipe, product);
  product = quantizer.weights(&job).product();
  const quant::QuantizedTensor& w = *product.b.quantized;
  product.b = {w.fp8_codes(false).transposed(), {w.row.scales, gemm::kScaleBlock, gemm::kScaleBlock}};
  Stage rest = quantizer.stage();
  give_rows(rest, product);
  job ? gemm::run_with_weights(rest, product, weights, *job) : gemm::run(rest, product);
}

void multiply_codes(const Stage& stage, const Layer& layer, const Problem& product, const Matrix& codes) {
  multiply(stage, layer, product, [&](Stage& /*rest*/, Problem& ready) { ready.a = scaled_rows(codes); });
}

Problem wgrad_of(const Layer& layer, const SortedRows& sorted, const Bands& bands, bool accumulate) {
  Problem wgrad = product_of(Kind::kWgrad, layer, sorted);
  wgrad.first_blocks = bands.first_bands();
  wgrad.epilogue.accumulate = accumulate;
  return wgrad;
}

// Writes the codes of dH, the gradient of b_up, and what `dgrad` asks for beside them.
void differentiate(Stage stage, const Layer& layer, const SortedRows& sorted, Problem dgrad,
                   const Matrix& grad_out, const DownGradients& grads) {
  const DType dtype = gradients_type(layer);
  const Tensor& buffer = grads.preactivation;
  const Matrix codes = buffer ? codes_in(buffer, layer, dtype)
                              : take_rows(stage, dtype, layer.rows(), layer.preactivation_width());
  const bool at_once = gemm::can_quantize_gradient(layer.activation, layer.expert_width());
  Matrix& stored = dgrad.epilogue.grad_preactivation;
  stored = at_once ? codes : take_rows(stage, DType::kBFloat16, codes.rows, codes.cols);
  const auto give_rows = [&](Stage& rest, Problem& ready) {
    quantize_tokens(rest, sorted, grad_out, dtype, ready);
  };
  if (grads.b_up) {
    const gemm::DeferredEpilogue deferred(stage, dgrad);
    multiply(stage, layer, deferred.storing(dgrad), give_rows);
    const Bands bands(stage, sorted);
    bands.differentiate_and_sum(stage, deferred, grads.b_up.matrix());
  } else {
    multiply(stage, layer, dgrad, give_rows);
  }
  if (!at_once) quantize_rows(stage, sorted.groups(), stored, codes);
}

void up_weight_gradients(Stage stage, const Layer& layer, const SortedRows& sorted, const Matrix& codes,
                         const UpGradients& grads) {
  const Bands bands(stage, sorted);
  Problem wgrad = wgrad_of(layer, sorted, bands, grads.accumulate);
  const Operand inputs =
      layer.weighs_inputs() ? weighted_inputs(stage, layer, sorted) : sorted.tokens(layer.x.matrix());
  wgrad.a = bands.quantize_columns(stage, inputs, kValues);
  wgrad.b = bands.quantize_columns(stage, Operand::rows(codes), codes.dtype);
  wgrad.out = Operand{grads.w_gate.stack()};
  (layer.w_gate.tensor ? wgrad.last_out : wgrad.out) = Operand{grads.w_up.stack()};
  gemm::run(stage, wgrad);
}

}  // namespace

const char* unmet_need(const Layer& layer, bool trains) {
  constexpr quant::Format kSquares{quant::Family::kFp8, quant::Blocking::kSquare};
  const auto& rules = layer.recipe.rules;
  if (!rules || rules->weights != kSquares || !rules->pow2)
    return "the recipe fp8_block with scales that are powers of two";
  if (layer.x.dtype() != DType::kBFloat16) return "a bfloat16 x";
  const auto is_whole = [](int64_t width) {
    return width > 0 && width % quant::kRunLength == 0 && width < quant::kMaxLength / 2;
  };
  if (!is_whole(layer.hidden_size()) || !is_whole(layer.expert_width()) || layer.num_experts() == 0 ||
      layer.rows() > quant::kMaxLength)
    return "widths that are positive multiples of 16, an expert, and at most 2^30 slots";
  const auto can_read = [&](const gemm::OperandArgument& w) {
    return !w.quantized || (!trains && w.quantized->format == kSquares);
  };
  if (!can_read(layer.w_up) || !can_read(layer.w_down) || layer.w_gate.quantized)
    return "weights that are not frozen in a quantized form";
  return nullptr;
}

void forward(Call& call, const Layer& layer, const Tensor& preactivation, const Tensor& out) {
  const SortedRows sorted(call, layer, layer.x.size(0));
  Stage::perform(call, [&](Stage stage) {
    sorted.sort(stage);
    const Matrix activations = take_rows(stage, kValues, layer.rows(), layer.expert_width());
    Problem up = product_of(Kind::kFprop, layer, sorted, layer.w_up, layer.w_gate);
    up.out = Operand::rows(activations);
    up.epilogue = {.finish = Finish::kActivate,
                   .bias = layer.b_up.matrix(),
                   .activation = layer.activation,
                   .preactivation = codes_in(preactivation, layer, DType::kUInt8)};
    multiply(stage, layer, up, [&](Stage& rest, Problem& ready) {
      if (!layer.weighs_inputs()) return quantize_tokens(rest, sorted, layer.x.matrix(), kValues, ready);
      ready.a = scaled_rows(take_rows(rest, kValues, layer.rows(), layer.hidden_size()));
      Stage briefly = rest;
      quantize_rows(rest, sorted.groups(), weighted_inputs(briefly, layer, sorted).matrix(),
                    ready.a.matrix());
    });

    const Matrix results = layer.is_sorted()
                               ? out.matrix()
                               : take_rows(stage, DType::kBFloat16, layer.rows(), layer.hidden_size());
    Problem down = product_of(Kind::kFprop, layer, sorted, layer.w_down);
    down.slots = sorted.row_slots(layer.is_sorted() && !layer.weighs_inputs());
    down.out = Operand::rows(results);
    down.epilogue = {.bias = layer.b_down.matrix(), .zero_fill = layer.is_sorted()};
    multiply_codes(stage, layer, down, activations);
    if (layer.is_sorted()) return;
    stage.launch(dispatch::GatherReduce{results, sorted.token_slots(!layer.weighs_inputs()), out.matrix()});
  });
}

void down_backward(Call& call, const Layer& layer, const Tensor& preactivation, const Tensor& grad_out,
                   const DownGradients& grads) {
  const SortedRows sorted(call, layer, layer.x.size(0));
  const WeightsGradient weights_gradient(call, layer, grads.weights);
  const Operand tokens = sorted.tokens(grad_out.matrix());
  Stage::perform(call, [&](Stage stage) {
    sorted.sort(stage, weights_gradient.local_ids());
    Problem dgrad = product_of(Kind::kDgrad, layer, sorted, layer.w_down);
    dgrad.slots = sorted.row_slots(!layer.weighs_inputs());
    if (grads.w_down)
      dgrad.out = Operand::rows(take_rows(stage, kValues, layer.rows(), layer.expert_width()));
    dgrad.epilogue = {.finish = Finish::kActivateGrad,
                      .activation = layer.activation,
                      .preactivation = codes_in(preactivation, layer, DType::kUInt8),
                      .dots = weights_gradient.dots()};
    if (grads.preactivation || grads.w_down || grads.weights || grads.b_up)
      differentiate(stage, layer, sorted, dgrad, grad_out.matrix(), grads);
    weights_gradient.finish(stage, sorted, grad_out.matrix());
    if (grads.b_down) gemm::run(stage, bgrad_of(sorted, dgrad.slots, tokens, grads.b_down));
    if (!grads.w_down) return;
    const Bands bands(stage, sorted);
    Problem wgrad = wgrad_of(layer, sorted, bands, grads.accumulate);
    wgrad.a = bands.quantize_columns(stage, dgrad.out, kValues);
    wgrad.b = bands.quantize_columns(stage, tokens, gradients_type(layer));
    wgrad.out = Operand{grads.w_down.stack()};
    gemm::run(stage, wgrad);
  });
}

void up_backward(Call& call, const Layer& layer, const Tensor& grad_preactivation, const UpGradients& grads) {
  const SortedRows sorted(call, layer, layer.x.size(0));
  const Matrix codes = codes_in(grad_preactivation, layer, gradients_type(layer));
  Stage::perform(call, [&](Stage stage) {
    sorted.sort(stage);
    if (grads.w_up || grads.w_gate) up_weight_gradients(stage, layer, sorted, codes, grads);
    if (!grads.x && !grads.weights) return;

    const bool in_place = layer.is_sorted() && !layer.weighs_inputs();
    const Matrix rows =
        in_place ? grads.x.matrix() : take_rows(stage, DType::kBFloat16, layer.rows(), layer.hidden_size());
    Problem dgrad = product_of(Kind::kDgrad, layer, sorted, layer.w_up, layer.w_gate);
    dgrad.out = Operand::rows(rows);
    dgrad.epilogue.zero_fill = in_place;
    multiply_codes(stage, layer, dgrad, codes);
    if (in_place) return;
    const dispatch::Slots slots = sorted.token_slots(layer.weighs_inputs());
    if (grads.x) stage.launch(dispatch::GatherReduce{rows, slots, grads.x.matrix()});
    if (grads.weights) stage.launch(dispatch::RowDots{layer.x.matrix(), rows, slots, grads.weights.matrix()});
  });
}

}  // namespace turnout::experts::fp8
