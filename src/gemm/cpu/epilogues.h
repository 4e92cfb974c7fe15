// What becomes of a tile's accumulators.
#pragma once

#include "gemm/cpu/tiles.h"

namespace turnout::gemm::cpu {

// `accumulators` has the tile's rows and is overwritten. For a gated activation it has two columns for each
// of the tile's: in turns if they are interleaved, or else all gates first. For kStore it may be the tile of
// `out` itself.
void finish_tile(const Problem& product, const Tile& tile, const Matrix& accumulators);

// Comes before that, if the product's scales are factors.
void apply_factors(const Problem& product, const Tile& tile, const Matrix& accumulators);

// The same for a tile of a kEpilogue, whose `a` it leaves as it is.
void finish_stored_tile(const Problem& product, const Tile& tile);

}  // namespace turnout::gemm::cpu
