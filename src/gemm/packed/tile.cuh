// What a block of the packed kernel computes: up to 32 or 64 rows of a group by 128 *slots*. A slot is a
// column of the product, and so a *line* of a weight. With a gated activation, 64 gates are followed by their
// ups.
#pragma once

#include "cuda/warp.h"
#include "gemm/operands.h"
#include "gemm/packed/backend.h"

namespace turnout::gemm::packed {

inline constexpr int kThreads = 128;
inline constexpr int kSlots = 128;
inline constexpr int kHalfSlots = kSlots / 2;
inline constexpr int kMaxTileRows = 64;

struct Params {
  RowProduct product;
  Weights weights;
  int32_t tile_cols;
  bool aligned;  // or else the loader copies byte by byte
};

struct Tile {
  int group;
  int first_row;
  int rows;  // none for a block that has no tile
  int col;
};

struct Line {
  const quant::QuantizedTensor* weight;
  int index;
  int column;   // of the product
  bool exists;  // if not, it repeats one that does
};

// The grid has blocks for the most tiles that any sizes could give. Each lane counts those of one group.
template <int kTileRows>
__device__ __forceinline__ Tile find_tile(const GroupTable& groups, int tile_cols) {
  const int lane = threadIdx.x % 32;
  int index = blockIdx.x / tile_cols;
  for (int first = 0; first < groups.count; first += 32) {
    const GroupSpan span = first + lane < groups.count ? groups.spans[first + lane] : GroupSpan{};
    const int tiles = ceil_div(span.rows, kTileRows);
    int end = tiles;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = __shfl_up_sync(kAllLanes, end, distance);
      if (lane >= distance) end += lower;
    }
    if (const unsigned later = __ballot_sync(kAllLanes, index < end); later != 0) {
      const auto of_owner = [&](int value) { return __shfl_sync(kAllLanes, value, __ffs(later) - 1); };
      const int skipped = (index - (end - tiles)) * kTileRows;
      return {of_owner(span.group), of_owner(span.begin + skipped),
              of_owner(min(span.rows - skipped, kTileRows)), static_cast<int>(blockIdx.x % tile_cols)};
    }
    if (__shfl_sync(kAllLanes, tiles, 31) == 0) break;  // empty groups come last
    index -= __shfl_sync(kAllLanes, end, 31);
  }
  return {};
}

__device__ __forceinline__ Line line_of(const Params& params, const Tile& tile, int slot) {
  const auto width = static_cast<int>(params.product.out.cols);
  const bool pairs = multiplies_pairs(params.product);
  const int wanted = pairs ? tile.col * kHalfSlots + slot % kHalfSlots : tile.col * kSlots + slot;
  const int output = min(wanted, width - 1);
  const Activation& activation = params.product.activation;
  const bool is_up = pairs && slot >= kHalfSlots;
  const auto column = static_cast<int>(is_up ? activation.up_column(output, width)
                                             : (pairs ? activation.gate_column(output) : output));
  if (is_up && params.weights.second.row.present)
    return {&params.weights.second, output, column, wanted < width};
  return {&params.weights.first, column, column, wanted < width};
}

}  // namespace turnout::gemm::packed
