// The slots of one pass, sorted by expert. Every pass sorts anew: that takes microseconds, and leaves nothing
// to keep, or to corrupt, between passes. Rows that came sorted are only numbered.
#pragma once

#include "dispatch/plan.h"
#include "dispatch/rows.h"
#include "experts/layer.h"
#include "gemm/one_token.h"

namespace turnout::experts {

class SortedRows {
 public:
  // With room for this many tokens, and at first for the first of them.
  SortedRows(Call& call, const Layer& layer, int64_t tokens);

  // Turns to the tokens from `first` on.
  void take(int64_t first, int64_t tokens);

  // Scratch with one row for each slot.
  Matrix carve(int64_t width) const;
  // The same from the caller's row_scratch, or none if that has fewer than `least` columns. It has at most
  // `width` of them.
  Matrix borrow(int64_t least, int64_t width) const;

  // Comes before all else on the stage. It also leaves each slot's expert in `local_ids`, if they are given.
  void sort(const Stage& stage, int32_t* local_ids = nullptr) const;

  const gemm::GroupTable& groups() const { return groups_; }
  gemm::RowSlots row_slots(bool weighted) const;
  dispatch::Slots token_slots(bool weighted) const;
  // Those of one token, which need no sort.
  gemm::TokenSlots unsorted_slots() const { return {plan_, layer_.expert_map.matrix(), weights_}; }

  // As the operand of a product: a matrix with a row for each token.
  gemm::Operand tokens(const Matrix& matrix) const {
    return gemm::Operand::rows(matrix, !layer_.is_sorted());
  }
  // A sorted copy of those, in `buffer`.
  gemm::Operand copy(const Stage& stage, const gemm::Operand& tokens, const Matrix& buffer,
                     bool weighted) const;

 private:
  void check_map() const;

  Call& call_;
  const Layer& layer_;
  dispatch::Plan plan_;
  Matrix weights_;
  gemm::GroupTable groups_;
  int32_t* mapped_ids_ = nullptr;
};

}  // namespace turnout::experts
