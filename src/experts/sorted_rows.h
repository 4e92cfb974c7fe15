// The slots of one pass, sorted by expert. Every pass sorts anew: that takes microseconds, and leaves nothing
// to keep, or to corrupt, between passes.
#pragma once

#include "dispatch/plan.h"
#include "dispatch/rows.h"
#include "experts/layer.h"
#include "gemm/problem.h"

namespace turnout::experts {

class SortedRows {
 public:
  SortedRows(Call& call, const Layer& layer);

  // Scratch with one row for each slot.
  Matrix carve(int64_t width) const;

  // Comes before all else on the stage.
  void sort(const Stage& stage) const;

  const gemm::GroupTable& groups() const { return groups_; }
  gemm::RowSlots row_slots(bool weighted) const;
  dispatch::Slots token_slots(bool weighted) const;

  // Copies the tokens that an operand would gather into `buffer`, and returns that.
  gemm::Operand copy(const Stage& stage, const gemm::Operand& tokens, const Matrix& buffer,
                     bool weighted) const;

 private:
  Call& call_;
  const Layer& layer_;
  dispatch::Plan plan_;
  gemm::GroupTable groups_;
};

}  // namespace turnout::experts
