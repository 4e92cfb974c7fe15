// Hopper's kernel for packed weights and many rows, in an fprop or a dgrad.
#pragma once

#include "gemm/problem.h"

namespace turnout::gemm::sm90::large_packed {

// Whether it would, if every address and stride were aligned.
bool takes_shapes(const Problem& product);
bool takes(const Problem& product);
void run(void* stream, const Problem& product, void* workspace);
// For an fprop's rows, in the order in which it dequantizes the weights.
int64_t workspace(const Problem& product);

}  // namespace turnout::gemm::sm90::large_packed
