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

// How the backward pass gets X again.
struct AdapterInput {
  gemm::Operand rows;
  std::optional<gemm::Activation> activation;  // of those
  gemm::RowSlots slots;                        // their weights scale it; the dgrad's slots then have none
};

// The steps for one fprop, whose `a` is X, or for one dgrad, whose `a` times the weights of its slots is dY.
// They do nothing if there is no adapter.
class AdapterSteps {
 public:
  // Gives the product its term, in scratch, if it `is_run`. project() or differentiate() must follow.
  AdapterSteps(Stage& stage, const Adapter& adapter, gemm::Problem& product, bool is_run = true);

  // Whether those could leave a sorted copy of the product's `a` as they read it, by shapes and types alone.
  bool can_copy(const Queue& queue) const;
  // Whether that is faster even for a product that would gather rather than have a copy made for it alone.
  bool copy_pays(const Queue& queue) const;
  // Asks them to. If they do, the copy takes its place in the product.
  void copy_to(const Matrix& copy) { copy_ = copy; }

  void project(const Stage& stage) const;
  void differentiate(const Stage& stage, const AdapterInput& input) const;

 private:
  void read_rows(Stage stage, const MatrixStack* factor) const;

  const Adapter& adapter_;
  gemm::Problem& product_;
  Matrix projected_;  // U or V
  Matrix copy_;
};

}  // namespace turnout::experts
