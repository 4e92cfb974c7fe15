// One warp per cluster turns tickets into tiles. Tiles differ in cost, with a group's size and at ragged
// edges, so clusters draw them from a counter instead of taking turns. Which block computes a tile changes no
// bit of it.
#pragma once

#include "gemm/hopper/pipeline.cuh"

namespace turnout::gemm::hopper {

// Finds the group of an item. Each lane holds one of 32 consecutive groups, and items only ever grow.
template <bool kSumsRows>
class GroupWalk {
 public:
  __device__ __forceinline__ explicit GroupWalk(const Params& params)
      : params_(params), tiles_n_(ceil_div(params.n, params.tiling.tile_n)) {
    load_groups();
  }

  // Lane r gets the tile of block r.
  __device__ __forceinline__ Tile find(int item) {
    unsigned later;
    while ((later = __ballot_sync(kAllLanes, item < items_end_)) == 0) {
      first_ += 32;
      if (first_ >= params_.groups.count + 2) return {.steps = Tile::kNoMore};
      load_groups();
    }
    const int owner = __ffs(later) - 1;
    const GroupSpan span{__shfl_sync(kAllLanes, span_.group, owner),
                         __shfl_sync(kAllLanes, span_.begin, owner),
                         __shfl_sync(kAllLanes, span_.rows, owner)};
    const GroupItems items = items_of(span);
    const TilePlace place =
        items.place(item - (__shfl_sync(kAllLanes, items_end_, owner) - items.count()), lane_index());
    const int m = place.m * kTileM;
    const int weight_steps = ceil_div(params_.fixed, kTileK) * (params_.split_k ? 2 : 1);
    // A tile of zeros is one step in which every load is out of bounds.
    const int rows = span.group < 0 ? 0 : span.rows;
    const int row_steps = params_.scaled ? ceil_div(rows, kScaleBlock) : ceil_div(rows, kTileK);
    return {.steps = rows == 0 ? 1 : (kSumsRows ? row_steps : weight_steps),
            .height = place.idle ? 0 : min(extent_m(span) - m, kTileM),
            .m = kSumsRows ? m : span.begin + m,
            .n = place.n * params_.tiling.tile_n,
            .group = span.group,
            .begin = span.begin,
            .end = span.begin + rows,
            .shared = place.shared};
  }

  // The items up to the groups now held: all of them, once find() has run out.
  __device__ __forceinline__ int items_seen() const { return __shfl_sync(kAllLanes, items_end_, 31); }

 private:
  __device__ __forceinline__ int extent_m(const GroupSpan& span) const {
    if (!kSumsRows) return span.rows;
    return span.group < 0 || (span.rows == 0 && params_.accumulate) ? 0 : params_.fixed;
  }

  __device__ __forceinline__ GroupItems items_of(const GroupSpan& span) const {
    return {ceil_div(extent_m(span), kTileM), tiles_n_, params_.tiling.cluster};
  }

  // After the groups come the rows before them and the rows behind them, if those are to be zeroed.
  __device__ __forceinline__ GroupSpan span_at(int index) const {
    const GroupTable& table = params_.groups;
    if (index < table.count) return table.spans[index];
    if (!params_.zero_fill || index > table.count + 1) return {-1, 0, 0};
    if (index == table.count) return {-1, 0, table.summary->begin};
    return {-1, table.summary->end, table.rows - table.summary->end};
  }

  __device__ __forceinline__ void load_groups() {
    const int before = items_seen();
    span_ = span_at(first_ + lane_index());
    if (kSumsRows && params_.scaled && span_.rows > 0)
      span_.begin = kScaleBlock * params_.first_blocks[span_.group];
    items_end_ = items_of(span_).count();
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = __shfl_up_sync(kAllLanes, items_end_, distance);
      if (lane_index() >= distance) items_end_ += lower;
    }
    items_end_ += before;
  }

  const Params& params_;
  const int tiles_n_;
  int first_ = 0;
  GroupSpan span_{};
  int items_end_ = 0;
};

template <bool kSumsRows>
__device__ __forceinline__ void schedule_tiles(const Params& params) {
  uint32_t* counter = &params.groups.summary->ticket;
  const int clusters = gridDim.x / params.tiling.cluster;
  GroupWalk<kSumsRows> walk(params);
  TileRing ring(params);
  int item = blockIdx.x / params.tiling.cluster;  // the first needs no ticket
  while (true) {
    const Tile tile = walk.find(item);
    ring.publish(tile);
    if (uniform(tile.steps) == Tile::kNoMore) break;
    ring.wait_until_empty();
    if (lane_index() == 0) item = clusters + atomicAdd(counter, 1);
    item = uniform(item);
  }
  // One ticket is drawn after each item, so whoever has the last can reset the counter for the next kernel.
  if (item - clusters == walk.items_seen() - 1 && lane_index() == 0) *counter = 0;
}

}  // namespace turnout::gemm::hopper
