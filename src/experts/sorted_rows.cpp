#include "experts/sorted_rows.h"

#include "experts/few_slots.h"

namespace turnout::experts {

SortedRows::SortedRows(Call& call, const Layer& layer)
    : call_(call),
      layer_(layer),
      plan_{.ids = layer.ids.matrix(),
            .num_experts = layer.num_experts(),
            .expert_offset = layer.expert_offset,
            .order = call.scratch<int32_t>(layer.rows()),
            .position = call.scratch<int32_t>(layer.rows()),
            .group_sizes = call.scratch<int32_t>(layer.num_experts()),
            .scratch = dispatch::Plan::carve_scratch(call, layer.rows(), layer.num_experts())},
      groups_(gemm::GroupTable::carve(call, layer.num_experts(), layer.rows())) {}

Matrix SortedRows::carve(int64_t width) const {
  const DType dtype = layer_.x.dtype();
  void* data =
      dispatch_float(dtype, [&]<typename T>() -> void* { return call_.scratch<T>(layer_.rows() * width); });
  return Matrix::packed(data, dtype, layer_.rows(), width);
}

void SortedRows::sort(const Stage& stage) const {
  if (!stage.runs()) return;
  if (const FewSlots few{plan_, groups_}; few.fits())
    return call_.queue().run([&] { sort_on_cpu(few); }, [&] { sort_on_gpu(call_.queue().stream, few); });
  dispatch::run(call_.queue(), plan_);
  gemm::fill_group_table(call_.queue(),
                         Matrix::packed(plan_.group_sizes, DType::kInt32, plan_.num_experts, 1), {}, groups_);
}

gemm::RowSlots SortedRows::row_slots(bool weighted) const {
  return {plan_.order, static_cast<int32_t>(plan_.ids.cols), weighted ? layer_.weights.matrix() : Matrix{}};
}

dispatch::Slots SortedRows::token_slots(bool weighted) const {
  return {.position = Matrix::packed(plan_.position, DType::kInt32, plan_.ids.rows, plan_.ids.cols),
          .weights = weighted ? layer_.weights.matrix() : Matrix{}};
}

gemm::Operand SortedRows::copy(const Stage& stage, const gemm::Operand& tokens, const Matrix& buffer,
                               bool weighted) const {
  const gemm::RowSlots slots = row_slots(weighted);
  stage.launch(dispatch::Gather{.x = tokens.matrix(),
                                .order = Matrix::packed(plan_.order, DType::kInt32, layer_.rows(), 1),
                                .k = slots.k,
                                .position = token_slots(false).position,
                                .slot_weights = slots.weights,
                                .range = {.end = {.device = &groups_.summary->end}},
                                .out = buffer});
  return gemm::Operand::rows(buffer);
}

}  // namespace turnout::experts
