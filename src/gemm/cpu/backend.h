// The CPU backend. Work is cut into tiles by shape alone and one thread computes a whole tile, so results do
// not depend on the number of threads.
#pragma once

#include "gemm/cpu/packed.h"
#include "gemm/operands.h"

namespace turnout::gemm::cpu {

inline bool takes(const Problem& product) { return is_basic(product) || can_multiply_packed(product); }
void run(void* stream, const Problem& product, void* workspace);

void run_wgrad(const Problem& product);
void run_bgrad(const Problem& product);

}  // namespace turnout::gemm::cpu
