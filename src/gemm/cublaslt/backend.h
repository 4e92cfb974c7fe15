// The backend for Blackwell's data-center cards: cuBLASLt's grouped product, in bfloat16, float16 and MXFP8.
//
// The library only multiplies and stores. Gathered rows are copied first, a bias is written to the result for
// it to add to, and any other epilogue follows as a pass of its own. A row's bits may depend on the others.
#pragma once

#include <functional>

#include "core/stage.h"
#include "cuda/lt/grouped.h"
#include "gemm/problem.h"
#include "turnout/cards.h"

namespace turnout::gemm::cublaslt {

inline constexpr int kOldestCapability = 100;
inline constexpr int kNewestCapability = 110;

// cuda::blas_multiply_groups, or a test's.
using Multiply = std::function<void(void* stream, const cuda::BlasGroups& groups, void* workspace)>;

inline turnout_path path_of(const Problem& product) {
  return product.has_quantized_operand() ? TURNOUT_PATH_GROUPED_MXFP8 : TURNOUT_PATH_GROUPED;
}

bool takes(const Problem& product);

void run(Stage stage, const Problem& product, const Multiply& multiply);

// False if the workspace has no room or the library no kernel. Another backend can then take the product.
bool attempt(const Stage& stage, const Problem& product, const Multiply& multiply);

}  // namespace turnout::gemm::cublaslt
