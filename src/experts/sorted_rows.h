// The slots of one pass, sorted by expert. Every pass sorts anew: that takes microseconds, and leaves nothing
// to keep, or to corrupt, between passes.
#pragma once

#include "dispatch/plan.h"
#include "dispatch/rows.h"
#include "experts/layer.h"
#include "gemm/products.h"

namespace turnout::experts {

// Token rows as the A operand of a product: where they are, to be gathered by its loader, or a sorted copy.
struct TokenOperand {
  Matrix rows;
  bool gather;
};

enum class Pass : uint8_t { kForward, kDown, kUp };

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

  // Whether a pass's products are to gather their token rows themselves. If not, they need a buffer.
  bool gathers_in_loader(Pass pass) const;
  bool can_gather(const gemm::Quantization& quantization) const;
  TokenOperand operand(const Stage& stage, const Matrix& tokens, const Matrix& buffer, bool gather,
                       bool weighted) const;

 private:
  Call& call_;
  const Layer& layer_;
  dispatch::Plan plan_;
  gemm::GroupTable groups_;
};

}  // namespace turnout::experts
