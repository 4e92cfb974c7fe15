// An fprop whose weights stay packed. Each thread dequantizes what it is about to multiply, in registers or
// in its cache. The values, the order of the terms and the place of each float32 scale are those of the
// fallback, so both give the same bits.
#pragma once

#include "gemm/cpu/streaming.h"
#include "gemm/cpu/tiles.h"

namespace turnout::gemm::cpu {

bool can_multiply_packed(const Problem& product);

// Whether so many rows take the streaming loop with weights whose float32 scales change along the sum. It
// sums in another order than the kernel for more rows does.
inline bool streams_scaled_weights(const Problem& product, int64_t rows) {
  return rows <= kMaxStreamedRows && product.kind == Kind::kFprop && !product.batch_invariant &&
         !product.by_recipe && !product.a.scales && size_of(product.a.dtype()) > 1;
}

// Fills the tile's accumulators, as finish_tile takes them.
void multiply_packed(const Problem& product, const Tile& tile, const Matrix& accumulators);

}  // namespace turnout::gemm::cpu
