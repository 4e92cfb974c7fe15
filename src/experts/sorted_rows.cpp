#include "experts/sorted_rows.h"

#include "experts/few_slots.h"
#include "experts/slot_work.h"

namespace turnout::experts {

SortedRows::SortedRows(Call& call, const Layer& layer, int64_t tokens) : call_(call), layer_(layer) {
  const int64_t rows = tokens * layer.choices();
  const int32_t experts = layer.num_experts();
  plan_ = {.num_experts = experts,
           .expert_offset = layer.expert_offset,
           .order = call.scratch<int32_t>(rows),
           .position = call.scratch<int32_t>(rows)};
  if (layer.grouping) {
    groups_ = layer.grouping->table();
  } else {
    plan_.group_sizes = call.scratch<int32_t>(experts);
    plan_.scratch = dispatch::Plan::carve_scratch(call, rows, experts);
    groups_ = gemm::GroupTable::carve(call, experts, rows);
  }
  groups_.all_groups = layer.all_experts;
  if (layer.expert_map) mapped_ids_ = call.scratch<int32_t>(rows);
  take(0, tokens);
}

void SortedRows::take(int64_t first, int64_t tokens) {
  plan_.ids = layer_.ids.matrix().row_range(first, tokens);
  plan_.ids.rows = tokens;
  plan_.ids.cols = layer_.choices();
  weights_ = layer_.weights.matrix().row_range(first, tokens);
  groups_.rows = static_cast<int32_t>(tokens * layer_.choices());
}

Matrix SortedRows::carve(int64_t width) const {
  const DType dtype = layer_.x.dtype();
  void* data =
      dispatch_float(dtype, [&]<typename T>() -> void* { return call_.scratch<T>(groups_.rows * width); });
  return Matrix::packed(data, dtype, groups_.rows, width);
}

Matrix SortedRows::borrow(int64_t least, int64_t width) const {
  const Tensor& lent = layer_.row_scratch;
  if (!lent || lent.numel() == 0 || lent.size(1) < least) return {};
  return Matrix::packed(lent.data(), lent.dtype(), groups_.rows, min_of(width, lent.size(1)));
}

void SortedRows::sort(const Stage& stage, int32_t* local_ids) const {
  if (!stage.runs()) return;
  if (layer_.grouping) {
    layer_.grouping->fill(call_);
    return stage.for_each(groups_.rows, NumberRows{groups_, plan_.order, plan_.position, local_ids});
  }
  const Queue& queue = call_.queue();
  const Matrix map = layer_.expert_map.matrix();
  if (map && call_.checks_values()) check_map();
  if (local_ids != nullptr) stage.for_each(groups_.rows, FindLocalId{plan_, map, local_ids});
  if (const FewSlots few{plan_, groups_, map}; queue.on_gpu && few.fits())
    return queue.run([] {}, [&] { sort_on_gpu(queue.stream, few); });
  dispatch::Plan plan = plan_;
  if (map) {
    stage.for_each(groups_.rows, FindLocalId{plan_, map, mapped_ids_});
    plan.ids = Matrix::packed(mapped_ids_, DType::kInt32, plan.ids.rows, plan.ids.cols);
  }
  dispatch::run(queue, plan);
  gemm::fill_group_table(queue, Matrix::packed(plan.group_sizes, DType::kInt32, plan.num_experts, 1), {},
                         groups_);
}

void SortedRows::check_map() const {
  for (const int64_t local : call_.read_indices(layer_.expert_map.matrix()))
    require(local >= -1 && local < groups_.count, "expert_map must hold -1 or one of the ", groups_.count,
            " local experts, got ", local);
}

gemm::RowSlots SortedRows::row_slots(bool weighted) const {
  return {plan_.order, static_cast<int32_t>(plan_.ids.cols), weighted ? weights_ : Matrix{}};
}

dispatch::Slots SortedRows::token_slots(bool weighted) const {
  return {.position = Matrix::packed(plan_.position, DType::kInt32, plan_.ids.rows, plan_.ids.cols),
          .weights = weighted ? weights_ : Matrix{}};
}

gemm::Operand SortedRows::copy(const Stage& stage, const gemm::Operand& tokens, const Matrix& buffer,
                               bool weighted) const {
  const gemm::RowSlots slots = row_slots(weighted);
  stage.launch(dispatch::Gather{.x = tokens.matrix(),
                                .order = Matrix::packed(plan_.order, DType::kInt32, groups_.rows, 1),
                                .k = slots.k,
                                .position = token_slots(false).position,
                                .slot_weights = slots.weights,
                                .range = {.end = {.device = &groups_.summary->end}},
                                .out = buffer.row_range(0, groups_.rows)});
  return gemm::Operand::rows(buffer);
}

}  // namespace turnout::experts
