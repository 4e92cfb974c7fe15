// How the Hopper kernel cuts a product into tiles, and in which order it takes them.
//
// A product is, for each group, D[M, N] = A[M, K] B[K, N]. A group's rows are M in an fprop or a dgrad and K
// in a wgrad. A block computes a tile of D; the one or two blocks of a cluster take an "item" of work
// together.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace turnout::gemm::sm90 {

inline constexpr int kTileM = 128;
inline constexpr int kWarpRows = 16;
inline constexpr int kTileK = 64;
inline constexpr int kWideTileN = 256;
inline constexpr int kNarrowTileN = 128;
// Shared memory for operands, in boxes of 64 lines. A scaled product gives up some for its results and
// scales.
inline constexpr int kOperandBoxes = 24;
inline constexpr int kScaledOperandBoxes = 18;
inline constexpr int kMaxTilesAhead = 4;

struct Tiling {
  int tile_n;
  int cluster;
  int blocks;
  int tiles_ahead;  // that a block may hold at once, the running one included
  int stages;
};

// What the host knows of a product before it runs: the sizes of the groups are only on the device.
struct Extents {
  int64_t groups;
  int64_t rows;
  int64_t fixed;  // whichever of M and K is not the group's rows
  int64_t n;
  bool wgrad;  // a wgrad
  int operand_boxes = kOperandBoxes;
  int64_t likely_rows = rows;  // in the groups
};

inline Tiling choose_tiling(const Extents& extents, int sms) {
  const int64_t occupied = clamp<int64_t>(extents.rows, 1, max_of<int64_t>(extents.groups, 1));
  const int64_t mean_rows = ceil_div(extents.likely_rows, occupied);
  const int64_t m = extents.wgrad ? extents.fixed : mean_rows;
  const int64_t k = extents.wgrad ? mean_rows : extents.fixed;
  const int64_t tile_rows = (extents.wgrad ? extents.groups : occupied) * ceil_div<int64_t>(m, kTileM);

  // Wide tiles in pairs move the fewest bytes per operation. But groups of a few rows only stream weights,
  // which many small tiles spread more evenly, and a small product has to fill the card first.
  const bool wide = m > kTileM / 2 && extents.n > kNarrowTileN &&
                    4 * tile_rows * ceil_div<int64_t>(extents.n, kWideTileN) >= 3 * int64_t{sms};
  const int tile_n = wide ? kWideTileN : kNarrowTileN;
  const int cluster = wide && sms >= 2 ? 2 : 1;
  // Every group, and each of the two runs of rows outside them, can end in a partial tile.
  const int64_t most_tile_rows = extents.wgrad ? tile_rows : extents.rows / kTileM + occupied + 2;
  const int64_t most_items = most_tile_rows * ceil_div<int64_t>(extents.n, tile_n);
  // Taking tiles early hides the tile counter's latency behind short tiles, but would unbalance long ones.
  const int tiles_ahead = k <= 8 * kTileK ? kMaxTilesAhead : 2;
  return {tile_n, cluster, static_cast<int>(min_of<int64_t>(sms / cluster, most_items)) * cluster,
          tiles_ahead, extents.operand_boxes * kTileK / (kTileM + tile_n)};
}

// For a product and its `next` (chain.cuh), from the tiling of each.
inline Tiling chained_tiling(const Tiling& first, const Tiling& second, int sms) {
  return {kNarrowTileN, 1, min_of(first.blocks + second.blocks, sms), kMaxTilesAhead,
          kOperandBoxes * kTileK / (kTileM + kNarrowTileN)};
}

// The operand that both blocks of a cluster need, and so load half each.
enum class Shared : int32_t { kNeither, kA, kB };

struct TilePlace {
  int m;  // in tiles
  int n;
  Shared shared;
  bool idle;  // the item has no tile for this block
};

// The items of one group.
//
// A pair of blocks takes two tiles of one column, which share B. An odd last row of tiles is paired along N
// instead, so a cluster wastes no more than single blocks would. Items go down bands of about 8 rows of
// pairs, column after column, so that the blocks running at one time share both operands in L2. The odd row
// goes with the last band, while that band's columns of B are still there.
struct GroupItems {
  static constexpr int kBand = 8;

  int tiles_m;
  int tiles_n;
  int cluster;

  TURNOUT_HOST_DEVICE int pairs() const { return cluster == 2 ? tiles_m / 2 : tiles_m; }
  TURNOUT_HOST_DEVICE int odd_rows() const { return tiles_m - pairs() * cluster; }
  TURNOUT_HOST_DEVICE int count() const { return pairs() * tiles_n + odd_rows() * ((tiles_n + 1) / 2); }

  TURNOUT_HOST_DEVICE TilePlace place(int item, int rank) const {
    const Shared paired = cluster == 2 ? Shared::kB : Shared::kNeither;
    const int full_bands = max_of((pairs() + kBand / 2) / kBand - 1, 0);
    const int band_items = kBand * tiles_n;
    if (item < full_bands * band_items) {
      const int pair = item / band_items * kBand + item % kBand;
      return {pair * cluster + rank, item % band_items / kBand, paired, false};
    }
    item -= full_bands * band_items;
    const int height = pairs() - full_bands * kBand;
    const int period = 2 * height + odd_rows();  // items per two columns
    const int column = item / period * 2;
    const int columns = min_of(tiles_n - column, 2);
    item %= period;
    if (item < columns * height) {
      const int second = item >= height ? 1 : 0;
      return {(full_bands * kBand + item - second * height) * cluster + rank, column + second, paired, false};
    }
    return {tiles_m - 1, column + rank, columns == 2 ? Shared::kA : Shared::kNeither, rank >= columns};
  }
};

}  // namespace turnout::gemm::sm90
