// The sizes of the portable kernels' tiles, and the choice between them.
//
// A block has 2 x 4 warps and computes one tile at a time. It walks along the depth in steps of 128 bytes,
// which are whole lines of L2, and its shared memory has a stage for each of several steps.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace turnout::gemm::sm80 {

inline constexpr int kTileThreads = 256;
inline constexpr int kStepBytes = 128;
// A warp multiplies a step in this many phases, each as deep as one mma.
inline constexpr int kPhases = 4;

template <typename T>
inline constexpr int kStepDepth = kStepBytes / sizeof(T);

template <int kRowCount, int kColCount, int kStageCount>
struct TileShape {
  static constexpr int kRows = kRowCount;
  static constexpr int kCols = kColCount;
  static constexpr int kHalfCols = kCols / 2;
  static constexpr int kWarpRows = kRows / 2;
  static constexpr int kWarpCols = kCols / 4;
  static constexpr int kStages = kStageCount;
  static constexpr int kStageBytes = (kRows + kCols) * kStepBytes;
};

// Moves the fewest bytes for each operation, through L2 and through shared memory.
using WideTile = TileShape<128, 256, 2>;
// Keeps the most bytes in flight, and spreads a small product over the card.
using NarrowTile = TileShape<64, 128, 4>;
// Leaves registers for a second set of accumulators.
using ScaledTile = TileShape<128, 128, 3>;

// For `count` results of about `rows` x `cols`. Both shapes sum in the same order.
inline bool takes_narrow_tiles(int64_t count, int64_t rows, int64_t cols, int sms) {
  constexpr int64_t kMostRows = 64;  // where the two take the same time on an H100
  const int64_t wide_tiles =
      count * ceil_div<int64_t>(rows, WideTile::kRows) * ceil_div<int64_t>(cols, WideTile::kCols);
  return rows <= kMostRows || cols <= NarrowTile::kCols || 2 * wide_tiles < sms;
}

}  // namespace turnout::gemm::sm80
