// An expert MLP whose arguments have been checked, and its passes. Each pass carves its scratch and
// then performs its kernels on a Stage.
#pragma once

#include <cstdint>
#include <optional>

#include "core/call.h"
#include "experts/adapter.h"
#include "gemm/activation.h"
#include "gemm/arguments.h"
#include "gemm/grouping.h"
#include "turnout/experts.h"

namespace turnout::experts {

struct Layer {
  const turnout_experts_args& options;  // for those that need no check
  Tensor x;
  Tensor ids;  // or else the rows of x are sorted, and there is a grouping
  Tensor weights;
  Tensor expert_map;
  std::optional<gemm::Grouping> grouping;
  int64_t all_experts = 0;  // if known
  gemm::OperandArgument w_up;
  gemm::OperandArgument w_gate;
  gemm::OperandArgument w_down;
  Tensor b_up;
  Tensor b_down;
  Adapter lora_up;
  Adapter lora_down;
  Tensor row_scratch;
  DeviceScalar expert_offset;
  gemm::Activation activation;
  gemm::Recipe recipe;
  bool rounds_rows = false;  // in place of a recipe, which would do no more than that

  bool is_sorted() const { return grouping.has_value(); }
  int64_t choices() const { return is_sorted() ? 1 : ids.size(1); }
  int64_t rows() const { return x.size(0) * choices(); }
  int32_t num_experts() const { return static_cast<int32_t>(w_down.tensor.size(0)); }
  int64_t hidden_size() const { return x.size(1); }
  int64_t expert_width() const { return w_down.tensor.size(1); }
  int64_t preactivation_width() const { return expert_width() * (activation.gated ? 2 : 1); }
  bool weighs_inputs() const { return options.weight_inputs != 0; }
};

struct DownGradients {
  Tensor preactivation;
  Tensor w_down;
  Tensor b_down;
  Tensor b_up;  // only in the fused FP8 layer, whose up half does not give it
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
