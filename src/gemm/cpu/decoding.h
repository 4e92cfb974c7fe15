// Scaled operands on their way to float32.
#pragma once

#include "gemm/cpu/blocks.h"
#include "gemm/operands.h"

namespace turnout::gemm::cpu {

// A block's values times their scales, in `buffer`, with contiguous rows.
Matrix decode_rows(const ScaledMatrix& source, Range rows, Range cols, Buffer& buffer);

// The same, in the source's own stride order.
Matrix decode(const ScaledMatrix& source, Range rows, Range cols, Buffer& buffer);

}  // namespace turnout::gemm::cpu
