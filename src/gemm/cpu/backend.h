// The CPU backend. Work is cut into tiles by shape alone and one thread computes a whole tile, so results do
// not depend on the number of threads.
#pragma once

#include "gemm/scaled.h"

namespace turnout::gemm::cpu {

void run(const RowProduct& product);
void run(const GroupProduct& product);
void run(const GroupSum& sum);
void run(const ScaledRowProduct& product);
void run(const ScaledGroupProduct& product);
void run_epilogue(const RowProduct& product, const Matrix& sums);

}  // namespace turnout::gemm::cpu
