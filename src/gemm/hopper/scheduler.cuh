// One warp per cluster turns tickets into tiles. Tiles differ in cost, with a group's size and at ragged
// edges, so clusters draw them from a counter instead of taking turns. Which block computes a tile changes no
// bit of it.
#pragma once

#include "gemm/group_walk.cuh"
#include "gemm/handover.cuh"
#include "gemm/hopper/pipeline.cuh"

namespace turnout::gemm::hopper {

// A product's work, for a GroupWalk.
template <bool kSumsRows>
struct ProductWork {
  const Params& params;
  int tiles_n;

  // After the groups come the rows before them and the rows behind them, if those are to be zeroed.
  __device__ __forceinline__ GroupSpan span_at(int index) const {
    const GroupTable& table = params.groups;
    if (index < table.count) {
      GroupSpan span = table.spans[index];
      if (kSumsRows && params.scaled && span.rows > 0)
        span.begin = kScaleBlock * params.first_blocks[span.group];
      return span;
    }
    if (!params.zero_fill || index > table.count + 1) return {-1, 0, 0};
    if (index == table.count) return {-1, 0, table.summary->begin};
    return {-1, table.summary->end, table.rows - table.summary->end};
  }

  __device__ __forceinline__ bool ends_with(int index, int rows) const {
    return kSumsRows || params.zero_fill ? index > params.groups.count : rows == 0;
  }

  __device__ __forceinline__ int extent_m(const GroupSpan& span) const {
    if (!kSumsRows) return span.rows;
    return span.group < 0 || (span.rows == 0 && params.accumulate) ? 0 : params.fixed;
  }

  __device__ __forceinline__ GroupItems items_of(const GroupSpan& span) const {
    return {ceil_div(extent_m(span), kTileM), tiles_n, params.tiling.cluster};
  }
  __device__ __forceinline__ int count_items(const GroupSpan& span) const { return items_of(span).count(); }
};

template <bool kSumsRows>
class TileFinder {
 public:
  __device__ __forceinline__ explicit TileFinder(const Params& params)
      : walk_({params, ceil_div(params.n, params.tiling.tile_n)}) {}

  // The tile of block `rank` of the cluster.
  __device__ __forceinline__ Tile find(int item, int rank) {
    if (!walk_.reach(item)) return {.steps = Tile::kNoMore};
    const auto [span, index] = walk_.locate(item);
    const ProductWork<kSumsRows>& work = walk_.work();
    const Params& params = work.params;
    const TilePlace place = work.items_of(span).place(index, rank);
    const int m = place.m * kTileM;
    const int weight_steps = ceil_div(params.fixed, kTileK) * (params.split_k ? 2 : 1);
    // A tile of zeros is one step in which every load is out of bounds.
    const int rows = span.group < 0 ? 0 : span.rows;
    const int row_steps = params.scaled ? ceil_div(rows, kScaleBlock) : ceil_div(rows, kTileK);
    return {.steps = rows == 0 ? 1 : (kSumsRows ? row_steps : weight_steps),
            .height = place.idle ? 0 : min(work.extent_m(span) - m, kTileM),
            .m = kSumsRows ? m : span.begin + m,
            .n = place.n * params.tiling.tile_n,
            .group = span.group,
            .begin = span.begin,
            .end = span.begin + rows,
            .shared = place.shared};
  }

  __device__ __forceinline__ int items_seen() const { return walk_.items_seen(); }

 private:
  GroupWalk<ProductWork<kSumsRows>> walk_;
};

template <bool kSumsRows>
__device__ __forceinline__ void schedule_tiles(const Params& params) {
  const int clusters = gridDim.x / params.tiling.cluster;
  TileFinder<kSumsRows> finder(params);
  TileRing ring(params);
  int item = blockIdx.x / params.tiling.cluster;  // the first needs no ticket
  while (true) {
    const Tile tile = finder.find(item, lane_index());
    ring.publish(tile);
    if (uniform(tile.steps) == Tile::kNoMore) break;
    ring.wait_until_empty();
    item = clusters + uniform(draw_ticket(params.groups));
  }
  return_ticket(params.groups, item - clusters, finder.items_seen());  // one is drawn after each item
}

}  // namespace turnout::gemm::hopper
