// What becomes of a tile's sums.
#pragma once

#include "gemm/cpu/tiles.h"

namespace turnout::gemm::cpu {

// `sums` has the tile's rows and is overwritten. For a gated activation it has two columns for each of the
// tile's: in turns if they are interleaved, or else all gates first. For kStore it may be the tile of `out`
// itself.
void finish_tile(const RowProduct& product, const Tile& tile, const Matrix& sums);

// The same for a tile of `sums` that are stored, [rows, columns of p], which it leaves as they are.
void finish_stored_tile(const RowProduct& product, const Tile& tile, const Matrix& sums);

}  // namespace turnout::gemm::cpu
