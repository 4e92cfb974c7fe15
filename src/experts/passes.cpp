// The kernels of each pass, in order. With H the pre-activations, A their activation and s the routing
// weights:
//
//   forward   H = X W_up + b_up and A, in one product;  Y = A W_down + b_down;  out = the sum of s Y
//   down      G = dOut W_down^T, whose epilogue recomputes A and gives dH = s G A', s A and <G, A>;
//             dW_down = (s A)^T dOut
//   up        dW_up = X^T dH;  dX = the sum of dH W_up^T
//
// The routing weights' gradient <dOut, Y> equals <G, A> + <dOut, b_down>, so neither A nor Y has to be kept.
#include "experts/layer.h"
#include "experts/slot_work.h"
#include "experts/sorted_rows.h"

namespace turnout::experts {
namespace {

using gemm::Epilogue;

// The routing weights' gradient, when they scale the experts' results.
class WeightsGradient {
 public:
  WeightsGradient(Call& call, const Layer& layer, const Tensor& gradient)
      : layer_(layer), gradient_(gradient) {
    if (!gradient) return;
    dots_per_row_ = ceil_div<int64_t>(layer.expert_width(), gemm::kDotColumns);
    dots_ = call.scratch<float>(layer.rows() * dots_per_row_);
    if (!layer.b_down) return;
    local_ids_ = call.scratch<int32_t>(layer.rows());
    bias_dots_ = call.scratch<float>(layer.rows());
  }

  // For the epilogue to fill.
  float* dots() const { return dots_; }

  void finish(const Stage& stage, const SortedRows& sorted, const Matrix& grad_out) const {
    if (!gradient_) return;
    const Matrix ids = layer_.ids.matrix();
    if (layer_.b_down) {
      stage.for_each(layer_.rows(), FindLocalId{ids, layer_.expert_offset, layer_.num_experts(), local_ids_});
      stage.launch(dispatch::RowDots{
          .x = grad_out,
          .rows = layer_.b_down.matrix(),
          .slots = {.position = Matrix::packed(local_ids_, DType::kInt32, ids.rows, ids.cols)},
          .out = Matrix::packed(bias_dots_, DType::kFloat32, ids.rows, ids.cols)});
    }
    stage.for_each(layer_.rows(), SumDots{sorted.token_slots(false).position.at<int32_t>(0), dots_,
                                          dots_per_row_, bias_dots_, gradient_.matrix()});
  }

 private:
  const Layer& layer_;
  const Tensor& gradient_;
  int64_t dots_per_row_ = 0;
  float* dots_ = nullptr;
  int32_t* local_ids_ = nullptr;
  float* bias_dots_ = nullptr;
};

// dW_up = X^T dH. `buffer` is for `part` columns of a sorted copy of x.
void multiply_up_weight_gradients(const Stage& stage, const Layer& layer, const SortedRows& sorted,
                                  const Matrix& grad, const UpGradients& grads, const Matrix& buffer,
                                  int64_t part, bool gather) {
  const int64_t d = layer.hidden_size();
  for (int64_t first = 0; first < d; first += part) {
    const int64_t count = min_of(part, d - first);
    const TokenOperand x = sorted.operand(stage, layer.x.matrix().columns(first, count),
                                          buffer.columns(0, count), gather, layer.weight_inputs);
    const auto part_of = [&](const Tensor& out) {
      return out ? out.stack().transposed().columns(first, count).transposed() : MatrixStack{};
    };
    gemm::multiply(stage, {.recipe = layer.up_quantization(true).recipe,
                           .groups = sorted.groups(),
                           .x = x.rows,
                           .grad = grad,
                           .gathered = x.gather ? gemm::Gathered::kX : gemm::Gathered::kNeither,
                           .slots = sorted.row_slots(false),
                           .out = part_of(grads.w_gate),
                           .last_out = part_of(grads.w_up),
                           .accumulate = grads.accumulate});
  }
}

}  // namespace

void forward(Call& call, const Layer& layer, const Tensor& preactivation, const Tensor& out) {
  const SortedRows sorted(call, layer);
  const Matrix activations = sorted.carve(layer.expert_width());
  const Matrix results = sorted.carve(layer.hidden_size());  // until then, the sorted copy of x
  const gemm::Quantization up = layer.up_quantization(false);
  // Tokens that are not aligned are always copied, or the size of the batch would decide which kernel they
  // get.
  const bool loadable = !call.queue().on_gpu || layer.x.matrix().rows_aligned();
  const bool gather =
      loadable && !layer.weight_inputs && sorted.gathers_in_loader(Pass::kForward) && sorted.can_gather(up);

  Stage::perform(call, [&](const Stage& stage) {
    sorted.sort(stage);
    const TokenOperand x = sorted.operand(stage, layer.x.matrix(), results, gather, layer.weight_inputs);
    const gemm::RowProductChain products{{.groups = sorted.groups(),
                                          .x = x.rows,
                                          .gather = x.gather,
                                          .slots = sorted.row_slots(false),
                                          .w = layer.first_up_weight(),
                                          .second_w = layer.second_up_weight(),
                                          .bias = layer.b_up.matrix(),
                                          .out = activations,
                                          .batch_invariant = layer.batch_invariant,
                                          .epilogue = Epilogue::kActivate,
                                          .activation = layer.activation,
                                          .preactivation = preactivation.matrix()},
                                         {.groups = sorted.groups(),
                                          .x = activations,
                                          .w = layer.w_down.tensor.stack(),
                                          .bias = layer.b_down.matrix(),
                                          .out = results,
                                          .batch_invariant = layer.batch_invariant}};
    gemm::multiply(stage, products, up, layer.down_quantization(false));
    stage.launch(dispatch::GatherReduce{results, sorted.token_slots(!layer.weight_inputs), out.matrix()});
  });
}

void down_backward(Call& call, const Layer& layer, const Tensor& preactivation, const Tensor& grad_out,
                   const DownGradients& grads) {
  const SortedRows sorted(call, layer);
  const gemm::Quantization down = layer.down_quantization(true);
  const bool multiplies = grads.preactivation || grads.w_down || grads.weights;
  const bool gather = !multiplies || (sorted.gathers_in_loader(Pass::kDown) && sorted.can_gather(down));
  const Matrix copy = gather ? Matrix{} : sorted.carve(layer.hidden_size());
  const Matrix weighted_activations = grads.w_down ? sorted.carve(layer.expert_width()) : Matrix{};
  const Matrix grad_preactivation = grads.preactivation || !multiplies
                                        ? grads.preactivation.matrix()
                                        : sorted.carve(layer.preactivation_width());
  const WeightsGradient weights_gradient(call, layer, grads.weights);
  const gemm::RowSlots weighted = sorted.row_slots(!layer.weight_inputs);

  Stage::perform(call, [&](const Stage& stage) {
    sorted.sort(stage);
    const TokenOperand grad = sorted.operand(stage, grad_out.matrix(), copy, gather, false);
    if (multiplies) {
      gemm::multiply(stage,
                     {.groups = sorted.groups(),
                      .x = grad.rows,
                      .gather = grad.gather,
                      .slots = weighted,
                      .w = layer.w_down.tensor.stack().transposed(),
                      .out = weighted_activations,
                      .epilogue = Epilogue::kActivateGrad,
                      .activation = layer.activation,
                      .preactivation = preactivation.matrix(),
                      .grad_preactivation = grad_preactivation,
                      .dots = weights_gradient.dots()},
                     down);
    }
    weights_gradient.finish(stage, sorted, grad_out.matrix());
    if (grads.w_down) {
      gemm::multiply(stage, {.recipe = layer.recipe,
                             .groups = sorted.groups(),
                             .x = weighted_activations,
                             .grad = grad.rows,
                             .gathered = grad.gather ? gemm::Gathered::kGrad : gemm::Gathered::kNeither,
                             .slots = sorted.row_slots(false),
                             .out = grads.w_down.stack(),
                             .accumulate = grads.accumulate});
    }
    if (grads.b_down) {
      stage.launch(gemm::GroupSum{sorted.groups(), grad_out.matrix(), true, weighted, grads.b_down.matrix()});
    }
  });
}

void up_backward(Call& call, const Layer& layer, const Tensor& grad_preactivation, const UpGradients& grads) {
  const SortedRows sorted(call, layer);
  const bool needs_x = grads.w_up || grads.w_gate;
  const bool needs_rows = grads.x || grads.weights;
  const bool gather =
      !needs_x || (!layer.weight_inputs && !layer.recipe && sorted.gathers_in_loader(Pass::kUp));
  // A step's memory peaks here, so x is copied half of its columns at a time, unless a scale may span them.
  const int64_t d = layer.hidden_size();
  const int64_t part =
      gather || layer.recipe ? d : min_of(d, round_up<int64_t>(ceil_div<int64_t>(d, 2), 256));
  // First the sorted copy of x, then the gradient of each row.
  const Matrix rows = needs_rows || !gather ? sorted.carve(needs_rows ? d : part) : Matrix{};
  const Matrix grad = grad_preactivation.matrix();

  Stage::perform(call, [&](const Stage& stage) {
    sorted.sort(stage);
    if (needs_x) multiply_up_weight_gradients(stage, layer, sorted, grad, grads, rows, part, gather);
    if (grads.b_up)
      stage.launch(gemm::GroupSum{.groups = sorted.groups(), .y = grad, .out = grads.b_up.matrix()});
    if (!needs_rows) return;

    gemm::multiply(stage,
                   {.groups = sorted.groups(),
                    .x = grad,
                    .w = layer.first_up_weight().transposed(),
                    .second_w = layer.second_up_weight().transposed(),
                    .out = rows},
                   layer.up_quantization(true));
    const dispatch::Slots slots = sorted.token_slots(layer.weight_inputs);
    if (grads.x) stage.launch(dispatch::GatherReduce{rows, slots, grads.x.matrix()});
    if (grads.weights) stage.launch(dispatch::RowDots{layer.x.matrix(), rows, slots, grads.weights.matrix()});
  });
}

}  // namespace turnout::experts
