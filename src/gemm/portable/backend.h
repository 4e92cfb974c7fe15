// The GPU backend for every card from sm_80 on, and for any type, strides and alignment. A row's bits never
// depend on the other rows. No dimension of an output is zero.
#pragma once

#include "gemm/scaled.h"

namespace turnout::gemm::portable {

void run(void* stream, const RowProduct& product);
void run(void* stream, const GroupProduct& product);
void run(void* stream, const GroupSum& sum);
void run(void* stream, const ScaledRowProduct& product);
void run(void* stream, const ScaledGroupProduct& product);
void run_epilogue(void* stream, const RowProduct& product, const Matrix& sums);

}  // namespace turnout::gemm::portable
