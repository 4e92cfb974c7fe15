// A low-rank adapter's share of each pass. With X the rows that its weight multiplies and dY the gradient of
// their product:
//
//   forward    U = X (scale a);       the product gains the term U b
//   backward   V = dY (scale b)^T;    the dgrad gains the term V a^T;   db = U^T dY;   da = X^T V
//
// U and V are as wide as the rank. U is kept for the backward pass, which saves it a pass over X.
#pragma once

#include <optional>

#include "core/stage.h"
#include "gemm/problem.h"

namespace turnout::experts {

inline constexpr int64_t kMaxRank = 256;

struct Adapter {
  Tensor a;
  Tensor b;
  float scale = 1;
  // Each pass reads those that concern it, and all are optional.
  Tensor hidden;  // U
  Tensor grad_a;
  Tensor grad_b;

  explicit operator bool() const { return static_cast<bool>(a); }
  int64_t padded_rank() const { return round_up<int64_t>(a.size(2), gemm::kRankStep); }
};

// The term of `fprop`, whose `a` is X. It lies in scratch, and is none if there is no adapter.
gemm::Segment fprop_term(Stage& stage, const Adapter& adapter, const gemm::Problem& fprop);

// How the backward pass gets X again.
struct AdapterInput {
  gemm::Operand rows;
  std::optional<gemm::Activation> activation;  // of those
  gemm::RowSlots slots;                        // their weights scale it; the dgrad's slots then have none
};

// Writes the adapter's gradients, and returns the term of `dgrad` if that `is_run`. dY is its `a` times the
// weights of its slots, which the term leaves to its epilogue.
gemm::Segment backward_term(Stage& stage, const Adapter& adapter, const gemm::Problem& dgrad, bool is_run,
                            const AdapterInput& input);

}  // namespace turnout::experts
