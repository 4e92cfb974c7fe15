// An fprop whose weights stay packed. Each thread dequantizes what it is about to multiply, in registers or
// in its cache. The values, the order of the terms and the place of each float32 scale are those of the
// fallback, so both give the same bits.
#pragma once

#include "gemm/cpu/tiles.h"

namespace turnout::gemm::cpu {

bool can_multiply_packed(const Problem& product);

// Fills the tile's accumulators, as finish_tile takes them.
void multiply_packed(const Problem& product, const Tile& tile, const Matrix& accumulators);

}  // namespace turnout::gemm::cpu
