// The warps that fill the stages, as in the main kernel: one drives TMA, and two gather an fprop's rows.
// The first also copies an fprop's scales, and in a dgrad the others prefetch them.
#pragma once

#include "gemm/sm90/large_packed/pipeline.cuh"
#include "gemm/sm90/loaders.cuh"

namespace turnout::gemm::sm90::large_packed {

// Calls body(part, step, the step's first column of the rows) once its stage is empty.
__device__ __forceinline__ void for_each_step(const Launch& launch, const Tile& tile, Stages& stages,
                                              auto&& body) {
#pragma unroll 1
  for (int part = 0; part < parts_of(launch, tile); ++part) {
#pragma unroll 1
    for (int step = 0; step < launch.steps; ++step, stages.advance()) {
      __syncwarp();
      stages.wait_until_empty();
      body(part, step, part * launch.lines + step * launch.step_terms);
    }
  }
}

// To the maps, two bytes of codes are one element. What a weight lacks arrives as zeros.
template <bool kDgrad>
__device__ __forceinline__ void load_codes(const Launch& launch, const Tile& tile, int part, int step,
                                           const Stages& stages) {
  const Params& params = launch.product;
  constexpr int kBoxes = kDgrad ? 2 : 4;
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    int3 at{0, 0, tile.group};
    if (!kDgrad) {
      at.x = step * (packed::kQuadBytes / 2);
      at.y = params.paired_gates ? tile.n / 2 + box / 2 * kBoxSide : tile.n + box * kBoxSide;
    } else if (launch.step_terms == kMostStepTerms) {
      at.x = tile.n / 4;
      at.y = (2 * step + box) * kBoxSide;
    } else {
      at.x = tile.n / 2 + box * kBoxSide;
      at.y = step * kBoxSide;
    }
    ptx::tma_load(stages.codes() + box * (kCodeBytes / kBoxes),
                  params.b_maps[!kDgrad && params.paired_gates ? box % 2 : part], at, stages.full_barrier());
  }
}

template <bool kDgrad>
__device__ __forceinline__ void load_by_tma(const Launch& launch) {
  const Params& params = launch.product;
  const int runs = params.gathered ? 0 : launch.step_terms / kTileK;
  Stages stages(launch.step_terms);
  TileQueue tiles(params);
  for (Tile tile; (tile = next_tile(tiles)).steps != Tile::kNoMore;) {
    const int boxes = tile.height > kBoxSide ? 2 : 1;
    packed::ScaleCopier<StepScales, kConsumerWarps> scales;
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps && !kDgrad; ++warp) {
      const WarpColumns columns(params, tile, warp);
      scales.aim(warp, launch.scales[warp / 2 % 2], tile.group,
                 launch.first_lines[columns.part] + min(columns.first + lane_index(), launch.lines - 1));
    }
    for_each_step(launch, tile, stages, [&](int part, int step, int column) {
      if constexpr (!kDgrad) {
        scales.copy(launch.scales[0], launch.scales[1], tile.group, step, launch.step_terms, stages.scales());
        ptx::cp_async_mbarrier_arrive_noinc(stages.full_barrier());
      }
      if (!ptx::elect_sync()) return;
      ptx::mbarrier_arrive_expect_tx(stages.full_barrier(), kCodeBytes + runs * boxes * kBoxBytes);
      load_codes<kDgrad>(launch, tile, part, step, stages);
#pragma unroll 1
      for (int run = 0; run < runs; ++run) {
#pragma unroll 1
        for (int box = 0; box < boxes; ++box)
          ptx::tma_load(stages.rows(run) + box * kBoxBytes, params.a_map,
                        ragged_box(tile.end, tile.m + box * kBoxSide, column + run * kTileK),
                        stages.full_barrier());
      }
    });
  }
}

// A warp fills one box of every run, from rows that have whole steps. Rows that a tile lacks reach only
// accumulators that are never stored.
__device__ __forceinline__ void load_by_gather(const Launch& launch, int box) {
  const Params& params = launch.product;
  Stages stages(launch.step_terms);
  TileQueue tiles(params);
  for (Tile tile; (tile = next_tile(tiles)).steps != Tile::kNoMore;) {
    const int count = tile.height - box * kBoxSide;
    const BoxRows tokens = BoxRows::slots(params, tile.m + box * kBoxSide, tile.end).tokens(params);
    for_each_step(launch, tile, stages, [&](int /*part*/, int /*step*/, int column) {
      const BoxChunks chunks(params.gathered, column);
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        if (i % 4 == 0 && 4 * i >= count) break;
        const uint32_t token = tokens[i];
        const auto* source = static_cast<const uint16_t*>(chunks.source(token));
        const uint32_t target = chunks.target(stages.rows() + box * kBoxBytes, i);
        ptx::cp_async_or_zero(target, source, token < INT32_MAX);
        ptx::cp_async_or_zero_if(launch.step_terms > kTileK, target + kRowBytes, source + kTileK,
                                 token < INT32_MAX);
      }
      ptx::cp_async_mbarrier_arrive_noinc(stages.full_barrier());
    });
  }
}

// The consumers load a dgrad's scales less than a step ahead, which does not cover a trip to DRAM. Each warp
// asks for one end of a tile's share of each line.
__device__ __forceinline__ void prefetch_scales(const Launch& launch, int end) {
  TileQueue tiles(launch.product);
  for (Tile tile; (tile = next_tile(tiles)).steps != Tile::kNoMore;) {
    const int block =
        min(tile.n + end * (kWideTileN - 1), launch.elements - 1) >> launch.scales[0].block_shift;
#pragma unroll 1
    for (int i = 0; i < parts_of(launch, tile) * (launch.format().has_zero_points ? 2 : 1); ++i) {
      const int part = i % launch.summed_parts();
      const packed::Places& places = launch.scales[part].places(i != part);
      const uint8_t* start = places.of_group(tile.group) + places.of_block(block);
#pragma unroll 4
      for (int line = lane_index(); line < launch.lines; line += kWarpSize)
        ptx::prefetch_l2_if(true, start + places.of_line(launch.first_lines[part] + line));
    }
  }
}

}  // namespace turnout::gemm::sm90::large_packed
