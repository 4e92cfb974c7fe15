// Runs a batched product piece by piece, as a plan says.
#pragma once

#include <array>
#include <cstdint>

#include "core/call.h"
#include "gemm/batched/plan.h"
#include "gemm/groups.h"

namespace turnout::gemm::batched {

class Pieces {
 public:
  // Carves the workspace. No size of the product is 0.
  Pieces(Call& call, const Product& product, const Plan& plan);

  void run();

 private:
  struct Place {
    Range batches;
    Range rows;
    Range cols;
  };

  // Scratch for one operand, and the first batch, line and depth of what it holds.
  struct Staging {
    BFloat16* data = nullptr;
    std::array<int64_t, 3> holds{-1, -1, -1};
  };

  void run_place(const Place& place);
  void multiply(Product piece, const Place& place, int64_t first_depth);
  Operand staged(const Operand& operand, Staging& stage, const std::array<int64_t, 3>& corner) const;
  bool multiply_natively(const Product& piece) const;
  void multiply_on_gpu(const Product& piece) const;

  Queue queue_;
  Product product_;
  Plan plan_;
  Staging left_;
  Staging right_;
  float* accumulators_ = nullptr;
  GroupTable groups_;
  void* blas_workspace_ = nullptr;
  int64_t blas_workspace_bytes_ = 0;
};

}  // namespace turnout::gemm::batched
