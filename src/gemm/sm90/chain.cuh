// An fprop of few rows and its `next` in one launch.
//
// Such products only stream weights, and between two launches the memory would idle for microseconds. Here a
// block goes from the first product's tiles straight on to the second's, and its loader fills the stages with
// their weights at once. Only the rows of A wait, until the first product has stored all of their group.
//
//   warp 0       draws tiles, and loads their weights
//   warps 2, 3   gather the rows of A
//   warps 4-11   multiply, and run the epilogue at once
#pragma once

#include "gemm/sm90/consumer.cuh"
#include "gemm/sm90/epilogue_activation.cuh"
#include "gemm/sm90/epilogue_store.cuh"
#include "gemm/sm90/kernel.cuh"

namespace turnout::gemm::sm90 {

// A block draws a tile only once it has asked for all of its last tile, so that none waits in a busy block.
template <bool kBKMajor>
__device__ __forceinline__ void draw_and_load(const Params& first, const Params& second) {
  StagePipeline stage(first);
  TileQueue tiles(first);
  TileCounter counter(first.groups, gridDim.x);
  GroupWalk first_walk(ProductWork<false>{first});
  GroupWalk second_walk(ProductWork<false>{second});
  const auto publish = [&](const Tile& tile) {
    tiles.wait_until_empty();
    tiles.publish(tile);
  };
  const auto load_product = [&](const Params& params, auto& walk) {
    counter.for_each_item(walk, [&](const GroupItem& item) {
      const Tile tile = walk.work().tile_of(item, 0);
      publish(tile);
      if (params.whole_lines && tile.end - tile.begin <= kTileM) {
        load_tile<false, kBKMajor, true>(params, tile, stage);
      } else {
        load_tile<false, kBKMajor>(params, tile, stage);
      }
    });
    publish({.steps = Tile::kNoMore});
  };
  load_product(first, first_walk);
  load_product(second, second_walk);
  counter.retire();
}

__device__ __forceinline__ void gather_for_both(const Params& first, const Params& second, int box) {
  StagePipeline stage(first);
  TileQueue tiles(first);
  tiles.for_each([&](const Tile& tile) { gather_tile<true>(first, tile, box, stage); });
  tiles.for_each([&](const Tile& tile) {
    if (box * kBoxSide < tile.height)
      await_group(first.groups, tile.group, tile.end - tile.begin, ceil_div(first.n, kNarrowTileN));
    gather_tile<true, true>(second, tile, box, stage);
  });
}

template <typename T, bool kBKMajor>
__device__ __forceinline__ void multiply_both(const Params& first, const Params& second, int warp) {
  TileQueue tiles(first);
  Consumer<T, false, kBKMajor, ActivateEpilogue<T>> activating(first, warp, StagePipeline(first));
  tiles.for_each([&](const Tile& tile) {
    activating.complete_narrow(tile);
    const int rows = min(strip_of(tile, warp).rows, kWarpRows);
    __syncwarp();
    if (rows > 0 && lane_index() == 0) report_rows(first.groups, tile.group, rows);
  });
  Consumer<T, false, kBKMajor, StoreEpilogue<T, false>> storing(second, warp, activating.stages());
  tiles.for_each([&](const Tile& tile) { storing.complete_narrow(tile); });
}

// Both products gather, and have one tiling of narrow tiles.
template <typename T, bool kBKMajor>
__global__ void __launch_bounds__(kThreads, 1)
    chained_gemms(const __grid_constant__ Params first, const __grid_constant__ Params second) {
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    prefetch_maps(first);
    prefetch_maps(second);
    initialize_barriers(first, false);
  }
  __syncthreads();
  ptx::await_previous_kernel();

  if (warp == 0) {
    draw_and_load<kBKMajor>(first, second);
  } else if (warp >= kProducerWarps) {
    multiply_both<T, kBKMajor>(first, second, warp - kProducerWarps);
  } else if (warp >= 2) {
    gather_for_both(first, second, warp - 2);
  }
}

template <typename T>
void launch_chain(void* stream, const Params& first, const Params& second, bool k_major) {
  cuda::launch(k_major ? chained_gemms<T, true> : chained_gemms<T, false>,
               {first.tiling.blocks, kThreads, sizeof(SharedMemory)}, stream, first, second);
}

}  // namespace turnout::gemm::sm90
