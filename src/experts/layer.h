// An expert MLP whose arguments have been checked, and its passes. Each pass carves its scratch and
// then performs its kernels on a Stage.
#pragma once

#include <cstdint>

#include "core/call.h"
#include "gemm/activation.h"
#include "gemm/quantized/arguments.h"
#include "gemm/quantized/products.h"

namespace turnout::experts {

struct Layer {
  Tensor x;
  Tensor ids;
  Tensor weights;
  gemm::Operand w_up;
  gemm::Operand w_gate;
  gemm::Operand w_down;
  Tensor b_up;
  Tensor b_down;
  DeviceScalar expert_offset;
  gemm::Activation activation;
  bool weight_inputs;
  bool batch_invariant;
  gemm::Recipe recipe;

  int64_t rows() const { return ids.numel(); }
  int32_t num_experts() const { return static_cast<int32_t>(w_down.tensor.size(0)); }
  int64_t hidden_size() const { return x.size(1); }
  int64_t expert_width() const { return w_down.tensor.size(1); }
  int64_t preactivation_width() const { return expert_width() * (activation.gated ? 2 : 1); }

  // The up projection as one weight, or as gate and up.
  MatrixStack first_up_weight() const { return (w_gate.tensor ? w_gate : w_up).tensor.stack(); }
  MatrixStack second_up_weight() const { return w_gate.tensor ? w_up.tensor.stack() : MatrixStack{}; }

  gemm::Quantization up_quantization(bool backward) const {
    const bool paired = static_cast<bool>(w_gate.tensor);
    return {.recipe = recipe.with_next_seed(),
            .input_gradient = backward,
            .w = (paired ? w_gate : w_up).if_quantized(),
            .second_w = paired ? w_up.if_quantized() : nullptr};
  }
  gemm::Quantization down_quantization(bool backward) const {
    return {.recipe = recipe, .input_gradient = backward, .w = w_down.if_quantized()};
  }
};

struct DownGradients {
  Tensor preactivation;
  Tensor w_down;
  Tensor b_down;
  Tensor weights;
  bool accumulate;
};

struct UpGradients {
  Tensor x;
  Tensor w_up;
  Tensor w_gate;
  Tensor b_up;
  Tensor weights;
  bool accumulate;
};

void forward(Call& call, const Layer& layer, const Tensor& preactivation, const Tensor& out);
void down_backward(Call& call, const Layer& layer, const Tensor& preactivation, const Tensor& grad_out,
                   const DownGradients& grads);
void up_backward(Call& call, const Layer& layer, const Tensor& grad_preactivation, const UpGradients& grads);

}  // namespace turnout::experts
