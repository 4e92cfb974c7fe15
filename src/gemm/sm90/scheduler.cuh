// One warp of each cluster turns the items that it draws into tiles.
#pragma once

#include "cuda/ptx/proxy.cuh"
#include "gemm/device/scheduler.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace turnout::gemm::sm90 {

// A product's work, for a GroupWalk.
template <bool kWgrad>
struct ProductWork {
  const Params& params;
  int tiles_n = ceil_div(params.n, params.tiling.tile_n);

  // After the groups come the rows before them and the rows behind them, if those are to be zeroed.
  __device__ __forceinline__ GroupSpan span_at(int index) const {
    const GroupTable& table = params.groups;
    if (index < table.count) {
      GroupSpan span = table.spans[index];
      if (kWgrad && params.scaled && span.rows > 0)
        span.begin = kScaleBlock * params.first_blocks[span.group];
      return span;
    }
    if (!params.zero_fill || index > table.count + 1) return {-1, 0, 0};
    if (index == table.count) return {-1, 0, table.summary->begin};
    return {-1, table.summary->end, table.rows - table.summary->end};
  }

  __device__ __forceinline__ bool ends_with(int index, int rows) const {
    return kWgrad || params.zero_fill ? index > params.groups.count : rows == 0;
  }

  __device__ __forceinline__ int extent_m(const GroupSpan& span) const {
    if (!kWgrad) return span.rows;
    return span.group < 0 || (span.rows == 0 && params.accumulate) ? 0 : params.fixed;
  }

  __device__ __forceinline__ GroupItems items_of(const GroupSpan& span) const {
    return {ceil_div(extent_m(span), kTileM), tiles_n, params.tiling.cluster};
  }
  __device__ __forceinline__ int count_items(const GroupSpan& span) const { return items_of(span).count(); }

  // The tile of block `rank` of the cluster.
  __device__ __forceinline__ Tile tile_of(const GroupItem& item, int rank) const {
    const GroupSpan& span = item.span;
    const TilePlace place = items_of(span).place(item.index, rank);
    const int m = place.m * kTileM;
    const int weight_steps = ceil_div(params.fixed, kTileK) * (params.split_k ? 2 : 1);
    // A tile of zeros is one step in which every load is out of bounds.
    const int rows = span.group < 0 ? 0 : span.rows;
    const int row_steps = params.scaled ? ceil_div(rows, kScaleBlock) : ceil_div(rows, kTileK);
    return {.steps = rows == 0 ? 1 : (kWgrad ? row_steps : weight_steps),
            .height = place.idle ? 0 : min(extent_m(span) - m, kTileM),
            .m = kWgrad ? m : span.begin + m,
            .n = place.n * params.tiling.tile_n,
            .group = span.group,
            .begin = span.begin,
            .end = span.begin + rows,
            .shared = place.shared};
  }
};

template <bool kWgrad>
__device__ __forceinline__ void schedule_tiles(const Params& params, bool awaits_weights = false) {
  GroupWalk walk(ProductWork<kWgrad>{params});
  TileQueue queue(params);
  TileCounter counter(params.groups, gridDim.x / params.tiling.cluster, blockIdx.x / params.tiling.cluster);
  int ready_group = -1;
  counter.for_each_item(walk, [&](const GroupItem& item) {
    if (awaits_weights && item.span.group >= 0 && item.span.group != ready_group) {
      await_group(params.groups, ready_group = item.span.group, params.awaited_squares, 1);
      ptx::fence_proxy_async_global();
    }
    queue.publish(walk.work().tile_of(item, lane_index()));
    queue.wait_until_empty();
  });
  queue.publish({.steps = Tile::kNoMore});
  counter.retire();
}

}  // namespace turnout::gemm::sm90
