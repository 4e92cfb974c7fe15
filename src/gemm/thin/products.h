// The products of a low-rank adapter that meet rows of full width:
//
//   projected[r] = wide[r] factor[g]^T                       for each row r of group g
//   gradient[g]  = thin[rows of g]^T wide[rows of g]
//
// Their time goes into reading `wide`. So on a GPU one kernel computes both in one pass over it, up to a rank
// of 32. Anything else is an ordinary fprop and an ordinary wgrad.
#pragma once

#include <optional>

#include "core/stage.h"
#include "gemm/problem.h"

namespace turnout::gemm::thin {

// The rank is a multiple of kRankStep. `factor`, `projected` and `thin` lie as a Segment's operands do.
struct Products {
  GroupTable groups;
  RowSlots slots;  // their weights, if any, scale the rows of `thin`
  Operand wide;
  // `wide` holds pre-activations and stands for their activation. There is then no projection.
  std::optional<Activation> activation;

  MatrixStack factor;  // optional [groups, rank, width]
  Matrix projected;    // [rows, rank]

  Matrix thin;           // [rows, rank]
  MatrixStack gradient;  // optional [groups, up to the rank, width], in any float type and with any strides

  Matrix copy;  // optional, in one pass alone: it gets the sorted rows of `wide`, and has aligned rows

  bool batch_invariant = false;
  bool allow_tf32 = false;

  int64_t width() const { return wide.matrix().cols / (activation && activation->gated ? 2 : 1); }
  bool has_gradient() const { return gradient.count > 0 && gradient.first.cols > 0; }
  int64_t rank() const { return factor ? projected.cols : thin.cols; }
};

// `scale` times [groups, rank, width] of any float type and strides, as a factor of type `dtype`.
MatrixStack pack(Stage& stage, const MatrixStack& values, float scale, DType dtype);

// Whether one kernel computes both products of such rows. That follows from shapes and types.
bool takes_one_pass(const Queue& queue, const GroupTable& groups, DType dtype, int64_t width, int64_t rank);

void run(Stage stage, Products products);

}  // namespace turnout::gemm::thin
