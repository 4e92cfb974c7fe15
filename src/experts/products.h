// What the passes build their products from.
#pragma once

#include "experts/layer.h"
#include "experts/slot_work.h"
#include "experts/sorted_rows.h"

namespace turnout::experts {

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
  // For the sort to fill.
  int32_t* local_ids() const { return local_ids_; }

  void finish(const Stage& stage, const SortedRows& sorted, const Matrix& grad_out) const {
    if (!gradient_) return;
    const Matrix position = sorted.token_slots(false).position;
    if (layer_.b_down) {
      stage.launch(dispatch::RowDots{
          .x = grad_out,
          .rows = layer_.b_down.matrix(),
          .slots = {.position = Matrix::packed(local_ids_, DType::kInt32, position.rows, position.cols)},
          .out = Matrix::packed(bias_dots_, DType::kFloat32, position.rows, position.cols)});
    }
    stage.for_each(layer_.rows(),
                   SumDots{position.at<int32_t>(0), dots_, dots_per_row_, bias_dots_, gradient_.matrix()});
  }

 private:
  const Layer& layer_;
  const Tensor& gradient_;
  int64_t dots_per_row_ = 0;
  float* dots_ = nullptr;
  int32_t* local_ids_ = nullptr;
  float* bias_dots_ = nullptr;
};

// A product over the sorted rows, whose operands are still to be given.
inline gemm::Problem product_of(gemm::Kind kind, const Layer& layer, const SortedRows& sorted) {
  return {.kind = kind,
          .groups = sorted.groups(),
          .slots = sorted.row_slots(false),
          .batch_invariant = kind == gemm::Kind::kFprop && layer.options.batch_invariant != 0,
          .by_recipe = static_cast<bool>(layer.recipe),
          .allow_tf32 = layer.options.allow_tf32 != 0,
          .rounds_rows = layer.rounds_rows};
}

// The same with its weights: one, or a pair.
inline gemm::Problem product_of(gemm::Kind kind, const Layer& layer, const SortedRows& sorted,
                                const gemm::OperandArgument& w, const gemm::OperandArgument& gate = {}) {
  const auto operand_of = [&](const gemm::OperandArgument& weight) {
    gemm::Operand operand = weight.as_weights(kind);
    if (kind == gemm::Kind::kDgrad) operand.data = operand.data.transposed();
    return operand;
  };
  gemm::Problem product = product_of(kind, layer, sorted);
  if (w.ready) {
    product.b = operand_of(w);
    Matrix& shape = product.b.data.first;
    (kind == gemm::Kind::kDgrad ? shape.rows : shape.cols) = w.ready->rows;
    shape.data = nullptr;
    product.b.quantized = &*w.ready;
    return product;
  }
  product.b = operand_of(gate.tensor ? gate : w);
  if (gate.tensor) product.second.b = operand_of(w);
  return product;
}

// A bias's gradient, from the gradient of the rows that it was added to.
inline gemm::Problem bgrad_of(const SortedRows& sorted, const gemm::RowSlots& slots,
                              const gemm::Operand& rows, const Tensor& out) {
  return {.kind = gemm::Kind::kBgrad,
          .groups = sorted.groups(),
          .slots = slots,
          .a = rows,
          .out = gemm::Operand::rows(out.matrix())};
}

}  // namespace turnout::experts
