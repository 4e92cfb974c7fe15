// The kernels of each pass, in order. With H the pre-activations, A their activation and s the routing
// weights:
//
//   forward   H = X W_up + b_up and A, in one product;  Y = A W_down + b_down;  out = the sum of s Y
//   down      G = dOut W_down^T, whose epilogue recomputes A and gives dH = s G A', s A and <G, A>;
//             dW_down = (s A)^T dOut
//   up        dW_up = X^T dH;  dX = the sum of dH W_up^T
//
// The routing weights' gradient <dOut, Y> equals <G, A> + <dOut, b_down>, so neither A nor Y has to be kept.
// A recipe quantizes each operand as it gathers it, and keeps no copy beyond the pass. A half that has both
// its products makes the two copies of their gradient at once. adapter.h says what a low-rank adapter adds.
#include "experts/products.h"
#include "gemm/fallback/steps.h"
#include "gemm/select.h"

namespace turnout::experts {
namespace {

using gemm::Finish;
using gemm::Kind;
using gemm::Multiplier;
using gemm::Operand;
using gemm::Problem;

void perform(Call& call, const gemm::Recipe& recipe, const SortedRows& sorted,
             const Multiplier::Sequence& sequence) {
  const auto* positions = static_cast<const int32_t*>(sorted.token_slots(false).position.data);
  Stage::perform(call, [&](const Stage& stage) { Multiplier::perform(stage, recipe, positions, sequence); });
}

bool needs_copy(const Call& call, const Problem& product) {
  return (product.a.gathered || product.b.gathered) && !gemm::gathers_in_loader(call.queue(), product);
}

// It takes the same scratch whether or not they are aligned already.
MatrixStack aligned_rows(Stage& stage, const MatrixStack& rows, bool are_aligned) {
  const gemm::CopyStack copy{rows, stage.take_stack(rows.first.dtype, 1, rows.first.rows, rows.first.cols)};
  if (are_aligned) return rows;
  stage.for_each(copy.items(), copy);
  return copy.to;
}

// A scale that spans tokens, and the pre-activations, need the whole batch at once.
int64_t tokens_at_once(const Layer& layer, bool trains) {
  const int64_t tokens = layer.x.size(0);
  if (trains || layer.recipe || layer.is_sorted()) return tokens;
  const gemm::GroupTable groups{.count = layer.num_experts(),
                                .rows = static_cast<int32_t>(layer.rows()),
                                .all_groups = layer.all_experts};
  const int64_t row_bytes =
      min_of<int64_t>(layer.expert_width() + layer.hidden_size(), 1 << 28) * size_of(layer.x.dtype());
  return ceil_div(tokens, gemm::parts_of_batch(groups, row_bytes));
}

// Scratch for each slot's row of `width` columns. The caller's may be narrower, if the rows are only
// `summed`.
Matrix slot_rows(const Layer& layer, const SortedRows& sorted, int64_t width, bool summed) {
  const bool is_plain = !layer.recipe && !layer.w_up.quantized && !layer.w_down.quantized && !layer.lora_up &&
                        !layer.lora_down && layer.options.batch_invariant == 0;
  const Matrix lent = sorted.borrow(summed && is_plain ? 1 : width, width);
  return lent ? lent : sorted.carve(width);
}

// For a sorted copy of `tokens`: `room`, if that is wide enough.
Matrix room_for_copy(Stage& stage, const SortedRows& sorted, const Operand& tokens, const Matrix& room) {
  const int64_t width = tokens.matrix().cols;
  return room && room.cols >= width ? room : stage.take_matrix(tokens.dtype(), sorted.groups().rows, width);
}

// Runs `steps` of an adapter, and then gives the product a sorted copy of its `a` if it `copies`. The steps
// leave that copy themselves where they can. Otherwise it may share their scratch.
void adapt_and_copy(Stage& stage, const SortedRows& sorted, Problem& product, AdapterSteps& adapter,
                    bool copies, Matrix room, const auto& steps) {
  const bool at_once = copies && adapter.can_copy(stage.queue());
  if (at_once) adapter.copy_to(room = room_for_copy(stage, sorted, product.a, room));
  steps();
  if (copies && product.a.gathered && !gemm::gathers_freely(stage, product))
    product.a = sorted.copy(stage, product.a, room_for_copy(stage, sorted, product.a, room), false);
}

// A plain product and the sum of each token's rows of it, in as many columns at a time as `sum.rows` has.
void multiply_and_sum(const Stage& stage, const Problem& product, const dispatch::GatherReduce& sum) {
  for (int64_t first = 0; first < sum.out.cols; first += sum.rows.cols) {
    const int64_t count = min_of(sum.rows.cols, sum.out.cols - first);
    Problem part = product;
    part.b.data = product.b.data.columns(first, count);
    if (product.second.b) part.second.b.data = product.second.b.data.columns(first, count);
    if (product.epilogue.bias) part.epilogue.bias = product.epilogue.bias.columns(first, count);
    part.out = Operand::rows(sum.rows.columns(0, count));
    gemm::run(stage, part);
    stage.launch(dispatch::GatherReduce{part.out.matrix(), sum.slots, sum.out.columns(first, count)});
  }
}

}  // namespace

void forward(Call& call, const Layer& layer, const Tensor& preactivation, const Tensor& out) {
  const int64_t tokens = layer.x.size(0);
  const int64_t part = tokens_at_once(layer, preactivation || layer.lora_up.hidden || layer.lora_down.hidden);
  SortedRows sorted(call, layer, part);
  const Operand activations = Operand::rows(sorted.carve(layer.expert_width()));
  // Until then, the sorted copy of x.
  const Matrix results =
      layer.is_sorted() ? out.matrix() : slot_rows(layer, sorted, layer.hidden_size(), true);
  const bool in_parts = results.cols < layer.hidden_size();
  // Tokens that are not aligned are always copied, or the size of the batch would decide which kernel they
  // get. A recipe's own copy serves for that.
  const bool loadable = !call.queue().on_gpu || in_parts || layer.recipe || layer.x.matrix().rows_aligned();
  // Beside packed weights that copy is not sorted, since their scratch would then depend on the strides.
  const bool stays_gathered = call.queue().on_gpu && layer.w_up.quantized && !layer.is_sorted();
  // The sort is what checks a map, and orders what is kept or adapted.
  const bool is_one_token = tokens == 1 && !layer.is_sorted() && !preactivation && !layer.recipe &&
                            !layer.lora_up && !layer.lora_down && !layer.weighs_inputs() && !in_parts &&
                            (loadable || stays_gathered) && !(layer.expert_map && call.checks_values());
  auto* counters = call.scratch<uint32_t>(call.queue().on_gpu ? gemm::kTokenCounters : 0);

  const auto run_part = [&](Stage stage, Multiplier& multiplier, int64_t first, int64_t count) {
    sorted.take(first, count);
    Problem up = product_of(Kind::kFprop, layer, sorted, layer.w_up, layer.w_gate);
    up.a = sorted.tokens(layer.x.matrix().row_range(first, count));
    up.out = activations;
    up.epilogue = {.finish = Finish::kActivate,
                   .bias = layer.b_up.matrix(),
                   .activation = layer.activation,
                   .preactivation = preactivation.matrix()};
    Problem down = product_of(Kind::kFprop, layer, sorted, layer.w_down);
    down.slots = sorted.row_slots(layer.is_sorted() && !layer.weighs_inputs());
    down.a = activations;
    down.out = Operand::rows(results);
    down.epilogue = {.bias = layer.b_down.matrix(), .zero_fill = layer.is_sorted()};
    const dispatch::GatherReduce sum{results, sorted.token_slots(!layer.weighs_inputs()),
                                     out.matrix().row_range(first, count)};
    if (stays_gathered) up.a.data = aligned_rows(stage, up.a.data, loadable);
    if (is_one_token) {
      Problem both = up;
      both.next = &down;
      if (gemm::attempt(stage, gemm::OneToken{both, sorted.unsorted_slots(), sum.out, counters})) return;
    }
    sorted.sort(stage);
    if (!(loadable || stays_gathered) || layer.weighs_inputs())
      up.a = sorted.copy(stage, up.a, room_for_copy(stage, sorted, up.a, results), layer.weighs_inputs());
    AdapterSteps adapter(stage, layer.lora_up, up);
    adapt_and_copy(stage, sorted, up, adapter, needs_copy(call, up) || adapter.copy_pays(call.queue()),
                   results, [&] { adapter.project(stage); });
    if (in_parts) {
      gemm::run(stage, up);
      return multiply_and_sum(stage, down, sum);
    }
    if (layer.recipe) {
      multiplier.run(stage, up);
      multiplier.run(stage, down);
    } else if (layer.lora_up || layer.lora_down) {
      gemm::run(stage, up);
      AdapterSteps(stage, layer.lora_down, down).project(stage);
      gemm::run(stage, down);
    } else {
      up.next = &down;
      gemm::run(stage, up);
    }
    if (!layer.is_sorted()) stage.launch(sum);
  };
  perform(call, layer.recipe, sorted, [&](const Stage& stage, Multiplier& multiplier) {
    int64_t first = 0;
    do {
      run_part(stage, multiplier, first, min_of(part, tokens - first));
    } while ((first += part) < tokens);
  });
}

void down_backward(Call& call, const Layer& layer, const Tensor& preactivation, const Tensor& grad_out,
                   const DownGradients& grads) {
  const SortedRows sorted(call, layer, layer.x.size(0));
  const bool multiplies = grads.preactivation || grads.w_down || grads.weights;
  const WeightsGradient weights_gradient(call, layer, grads.weights);
  const Operand tokens = sorted.tokens(grad_out.matrix());
  Problem dgrad = product_of(Kind::kDgrad, layer, sorted, layer.w_down);
  dgrad.slots = sorted.row_slots(!layer.weighs_inputs());
  if (grads.w_down) dgrad.out = Operand::rows(sorted.carve(layer.expert_width()));
  dgrad.epilogue = {.finish = Finish::kActivateGrad,
                    .activation = layer.activation,
                    .preactivation = preactivation.matrix(),
                    .grad_preactivation = grads.preactivation || !multiplies
                                              ? grads.preactivation.matrix()
                                              : sorted.carve(layer.preactivation_width()),
                    .dots = weights_gradient.dots()};
  Problem wgrad = product_of(Kind::kWgrad, layer, sorted);
  wgrad.a = dgrad.out;
  wgrad.out = {grads.w_down.stack()};
  wgrad.epilogue.accumulate = grads.accumulate;

  perform(call, layer.recipe, sorted, [&](Stage stage, Multiplier& multiplier) {
    sorted.sort(stage, weights_gradient.local_ids());
    dgrad.a = wgrad.b = tokens;
    AdapterSteps adapter(stage, layer.lora_down, dgrad, multiplies);
    const bool copies = (multiplies && needs_copy(call, dgrad)) || (grads.w_down && needs_copy(call, wgrad));
    const int64_t d = layer.hidden_size();
    adapt_and_copy(stage, sorted, dgrad, adapter, copies, sorted.borrow(d, d), [&] {
      adapter.differentiate(
          stage, {Operand::rows(preactivation.matrix()), layer.activation, sorted.row_slots(false)});
    });
    wgrad.b = dgrad.a;
    if (multiplies) multiplier.run(stage, dgrad, static_cast<bool>(grads.w_down));
    weights_gradient.finish(stage, sorted, grad_out.matrix());
    if (grads.w_down) multiplier.run(stage, wgrad);
    if (grads.b_down) gemm::run(stage, bgrad_of(sorted, dgrad.slots, tokens, grads.b_down));
  });
}

void up_backward(Call& call, const Layer& layer, const Tensor& grad_preactivation, const UpGradients& grads) {
  const SortedRows sorted(call, layer, layer.x.size(0));
  const gemm::Recipe recipe = layer.recipe.with_next_seed();
  const Operand grad = Operand::rows(grad_preactivation.matrix());
  Problem wgrad = product_of(Kind::kWgrad, layer, sorted);
  wgrad.a = sorted.tokens(layer.x.matrix());
  wgrad.b = grad;
  wgrad.epilogue.accumulate = grads.accumulate;
  const bool needs_x = grads.w_up || grads.w_gate;
  const bool copies = needs_x && (layer.weighs_inputs() || needs_copy(call, wgrad));
  // Sorted rows get their gradient straight from the dgrad, unless it is still to be weighted.
  const bool in_place = layer.is_sorted() && !layer.weighs_inputs();
  const bool multiplies = grads.x || grads.weights;
  const bool needs_rows = multiplies && !in_place;
  // A step's memory peaks here, so x is copied half of its columns at a time, unless a scale may span them.
  const int64_t d = layer.hidden_size();
  const int64_t part = !copies || recipe ? d : min_of(d, round_up<int64_t>(ceil_div<int64_t>(d, 2), 256));
  // First the sorted copy of x, then the gradient of each row.
  const bool only_summed = !copies && !grads.weights;
  // Without that copy, a recipe's wgrad has the room for its own.
  const bool takes_rows_late = recipe && needs_rows && !copies && !sorted.borrow(d, d);
  Matrix rows = (needs_rows || copies) && !takes_rows_late
                    ? slot_rows(layer, sorted, needs_rows ? d : part, only_summed)
                    : Matrix{};

  perform(call, recipe, sorted, [&](Stage stage, Multiplier& multiplier) {
    sorted.sort(stage);
    for (int64_t first = 0; needs_x && first < d; first += part) {
      const int64_t count = min_of(part, d - first);
      const auto part_of = [&](const Tensor& out) {
        return out ? Operand{out.stack().transposed().columns(first, count).transposed()} : Operand{};
      };
      wgrad.a = sorted.tokens(layer.x.matrix().columns(first, count));
      if (layer.weighs_inputs() || (copies && !gemm::gathers_freely(stage, wgrad)))
        wgrad.a = sorted.copy(stage, wgrad.a, rows.columns(0, count), layer.weighs_inputs());
      wgrad.out = part_of(grads.w_gate);
      (layer.w_gate.tensor ? wgrad.last_out : wgrad.out) = part_of(grads.w_up);
      multiplier.run(stage, wgrad, multiplies);
    }
    if (grads.b_up) gemm::run(stage, bgrad_of(sorted, {}, grad, grads.b_up));

    Problem dgrad = product_of(Kind::kDgrad, layer, sorted, layer.w_up, layer.w_gate);
    dgrad.a = grad;
    AdapterSteps(stage, layer.lora_up, dgrad, multiplies)
        .differentiate(stage, {sorted.tokens(layer.x.matrix()), {}, sorted.row_slots(layer.weighs_inputs())});
    if (!multiplies) return;
    if (takes_rows_late) rows = stage.take_matrix(layer.x.dtype(), layer.rows(), d);
    const dispatch::Slots slots = sorted.token_slots(layer.weighs_inputs());
    if (!in_place && rows.cols < d) return multiply_and_sum(stage, dgrad, {rows, slots, grads.x.matrix()});
    dgrad.out = Operand::rows(in_place ? grads.x.matrix() : rows);
    dgrad.epilogue.zero_fill = in_place;
    multiplier.run(stage, dgrad);
    if (in_place) return;
    if (grads.x) stage.launch(dispatch::GatherReduce{rows, slots, grads.x.matrix()});
    if (grads.weights) stage.launch(dispatch::RowDots{layer.x.matrix(), rows, slots, grads.weights.matrix()});
  });
}

}  // namespace turnout::experts
