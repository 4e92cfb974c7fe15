// The warps that fill the stages, as in the main kernel: one drives TMA, and two gather an fprop's rows.
// The first also copies an fprop's scales.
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

// Of the 32 lines of a consumer warp in an fprop. One that does not exist repeats one that does.
__device__ __forceinline__ int line_of(const Launch& launch, const Tile& tile, int warp, int index) {
  const WarpColumns columns(launch.product, tile, warp);
  return launch.first_lines[columns.part] + min(columns.first + index, launch.lines - 1);
}

// What the first warp copies of a tile's scales, a step at a time. In a dgrad that is nothing.
struct NoScales {
  __device__ __forceinline__ NoScales(const Launch& /*launch*/, const Tile& /*tile*/) {}
};

// An fprop's scales of 8 or 16 bits, and its zero points.
class ShortScales {
 public:
  __device__ __forceinline__ ShortScales(const Launch& launch, const Tile& tile)
      : launch_(launch), group_(tile.group) {
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp)
      copier_.aim(warp, launch.scales[warp / 2 % 2], tile.group, line_of(launch, tile, warp, lane_index()));
  }
  __device__ __forceinline__ void copy(int step, uint32_t table) const {
    copier_.copy(launch_.scales[0], launch_.scales[1], group_, step, launch_.step_terms, table);
  }

 private:
  const Launch& launch_;
  const int group_;
  packed::ScaleCopier<StepScales, kConsumerWarps> copier_;
};

// A float32 scale serves two steps, and comes with the step before them. Each lane of the consumers gets one.
class FloatScales {
 public:
  __device__ __forceinline__ FloatScales(const Launch& launch, const Tile& tile) : launch_(launch) {
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp) {
      const packed::Places& places = launch.scales[warp / 2 % 2].scales;
      starts_[warp] = places.of_group(tile.group) +
                      places.of_line(line_of(launch, tile, warp, lane_index() / 4 + lane_index() % 4 * 8));
    }
  }
  __device__ __forceinline__ void copy(int step, uint32_t table) const {
    if (step > 0 && (step % 2 == 0 || step + 1 == launch_.steps)) return;
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp)
      ptx::cp_async_streaming<4>(
          table + 4 * (warp * kWarpSize + lane_index()),
          starts_[warp] + launch_.scales[warp / 2 % 2].scales.of_element((step + 1) / 2 * kScaleBlock), 4);
  }

 private:
  const Launch& launch_;
  const uint8_t* starts_[kConsumerWarps];
};

template <typename Scales>
__device__ __forceinline__ void load_by_tma(const Launch& launch) {
  constexpr bool kDgrad = std::is_same_v<Scales, NoScales>;
  const Params& params = launch.product;
  const int runs = params.gathered ? 0 : launch.step_terms / kTileK;
  Stages stages(launch.step_terms);
  TileQueue tiles(params);
  for (Tile tile; (tile = next_tile(tiles)).steps != Tile::kNoMore;) {
    const int boxes = tile.height > kBoxSide ? 2 : 1;
    const Scales scales(launch, tile);
    for_each_step(launch, tile, stages, [&](int part, int step, int column) {
      if (ptx::elect_sync()) {
        ptx::mbarrier_arrive_expect_tx(stages.full_barrier(), kCodeBytes + runs * boxes * kBoxBytes);
        load_codes<kDgrad>(launch, tile, part, step, stages);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i / 2 < runs && i % 2 < boxes)
            ptx::tma_load(stages.rows(i / 2) + i % 2 * kBoxBytes, params.a_map,
                          ragged_box(tile.end, tile.m + i % 2 * kBoxSide, column + i / 2 * kTileK),
                          stages.full_barrier());
        }
      }
      if constexpr (!kDgrad) {
        __syncwarp();
        scales.copy(step, stages.scales());
        ptx::cp_async_mbarrier_arrive_noinc(stages.full_barrier());
      }
    });
  }
}

// A warp fills one box of every run, from rows that have whole steps. Rows that a tile lacks reach only
// accumulators that are never stored, so any token will do for them.
template <int kRuns>
__device__ __forceinline__ void load_by_gather(const Launch& launch, int box) {
  const Params& params = launch.product;
  const BoxChunks chunks(params.gathered, 0);
  Stages stages(kRuns * kTileK);
  TileQueue tiles(params);
  for (Tile tile; (tile = next_tile(tiles)).steps != Tile::kNoMore;) {
    const int count = tile.height - box * kBoxSide;
    const BoxRows tokens = BoxRows::slots(params, tile.m + box * kBoxSide, tile.end).tokens(params);
    const uint16_t* sources[kRowsPerLane];
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const uint32_t token = tokens[i];
      sources[i] = static_cast<const uint16_t*>(chunks.source(token < INT32_MAX ? token : 0));
    }
    for_each_step(launch, tile, stages, [&](int /*part*/, int /*step*/, int column) {
      const uint32_t targets[2] = {chunks.target(stages.rows() + box * kBoxBytes, 0),
                                   chunks.target(stages.rows() + box * kBoxBytes, 1)};
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        if (i % 4 == 0 && 4 * i >= count) break;
#pragma unroll
        for (int run = 0; run < kRuns; ++run)
          ptx::cp_async_streaming<16>(targets[i % 2] + i / 2 * 1024 + run * kRowBytes,
                                      sources[i] + column + run * kTileK, 16);
      }
      ptx::cp_async_mbarrier_arrive_noinc(stages.full_barrier());
    });
  }
}

}  // namespace turnout::gemm::sm90::large_packed
