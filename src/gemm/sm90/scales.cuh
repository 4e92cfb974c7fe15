// The scales of a scaled product. Two warps copy those of each K step, one for each row and column of the
// tile, into the stage's share of shared memory. If the rows of A are gathered, those warps copy them too.
#pragma once

#include "gemm/sm90/loaders.cuh"

namespace turnout::gemm::sm90 {

inline constexpr int kResultBoxBytes = kWarpRows * kBoxSide * 2;
inline constexpr int kMaxScaledStages = kScaledOperandBoxes / (kBoxesOfA + kNarrowTileN / kBoxSide);

struct alignas(16) StageScales {
  float a[kTileM];
  float b[kWideTileN];  // in the order of column_place(), or one for each box of the tile
};

// What a scaled product keeps behind its operands.
struct ScaledMemory {
  char results[kConsumerWarps][kWideTileN / kBoxSide][kResultBoxBytes];
  StageScales scales[kMaxScaledStages];
};
static_assert(kScaledOperandBoxes * kBoxBytes + sizeof(ScaledMemory) <= offsetof(SharedMemory, tiles));

__device__ __forceinline__ ScaledMemory& scaled_memory() {
  return *reinterpret_cast<ScaledMemory*>(shared_memory().operands[kScaledOperandBoxes]);
}

// Of each 16 columns, the four that a lane has accumulators of lie together.
__device__ __forceinline__ int column_place(int column) {
  return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2;
}

// Stands in for scales that were left out.
__device__ const float kUnitScale = 1.0F;

// The column of the product at which the tile's box number `lane` starts.
__device__ __forceinline__ int box_column(const Params& params, const Tile& tile) {
  const int box = lane_index() % (kWideTileN / kBoxSide);
  if (params.paired_gates) return tile.n / 2 + box / 2 * kBoxSide + box % 2 * params.gate_columns;
  return tile.n + box * kBoxSide;
}

// A warp fills one box of A in every stage, with its rows' scales, and the second warp adds those of B. A
// token's scales are contiguous, and both operands have one for each step.
__device__ __forceinline__ void gather_scaled_rows(const Params& params, int box) {
  const Matrix& of_tokens = params.a_scales.values.first;
  const Scales& of_weights = params.b_scales;
  StagePipeline stage(params);
  TileQueue(params).for_each([&](const Tile& tile) {
    const bool needed = box * kBoxSide < tile.height;
    const BoxRows rows = BoxRows::slots(params, tile.m + box * kBoxSide, tile.end).tokens(params);
    const float* weight_scale = of_weights.at(tile.group, min(box_column(params, tile), params.n - 1), 0);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, stage.advance()) {
      const BoxChunks chunks(params.gathered, step * kTileK);
      const uint32_t token_limit = chunks.exist() ? INT32_MAX : 0;
      const uint32_t scales = ptx::shared_address(&scaled_memory().scales[stage.index()]);
      stage.wait_until_empty();
      if (needed) {
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
          const uint32_t token = rows[i];
          ptx::cp_async_or_zero(chunks.target(stage.box(box), i), chunks.source(token), token < token_limit);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int row = box * kBoxSide + 32 * half + lane_index() % 8 * 4 + lane_index() / 8;
          const uint32_t token = rows.held[half] == UINT32_MAX ? 0 : rows.held[half];
          const void* source = ptx::mad_wide(token, 4 * static_cast<uint32_t>(of_tokens.row_stride),
                                             static_cast<const float*>(of_tokens.data) + step);
          ptx::cp_async_streaming<4>(scales + 4 * row, source, 4);
        }
      }
      if (box == 1) ptx::cp_async_streaming<4>(scales + 4 * (kTileM + lane_index()), weight_scale, 4);
      weight_scale += of_weights.values.first.col_stride;
      ptx::cp_async_mbarrier_arrive_noinc(stage.full_barrier());
    }
  });
}

// `kStepDepth` is in the operands' own elements. Lines that do not exist get the scale of the last that does.
template <bool kWgrad, int kStepDepth>
__device__ __forceinline__ void load_scales(const Params& params, bool of_a) {
  if constexpr (!kWgrad && kStepDepth == kScaleBlock) {
    if (params.gathered) return gather_scaled_rows(params, of_a ? 0 : 1);
  }
  constexpr int kMostPerLane = kWideTileN / 32;
  const Scales& scales = of_a ? params.a_scales : params.b_scales;
  const Matrix& values = scales.values.first;
  const float* const start = values ? static_cast<const float*>(values.data) : &kUnitScale;
  const bool by_boxes = !of_a && !params.column_scales;
  const int copies = of_a ? kTileM / 32 : (by_boxes ? 1 : params.tiling.tile_n / 32);
  const uint32_t place =
      of_a ? lane_index() : kTileM + (by_boxes ? lane_index() : column_place(lane_index()));
  StagePipeline stage(params);
  TileQueue(params).for_each([&](const Tile& tile) {
    const bool exists = tile.end > tile.begin && tile.height > 0;
    const int first = by_boxes ? box_column(params, tile) : (of_a ? tile.m : tile.n) + lane_index();
    const int last = (of_a ? tile.m + tile.height : params.n) - 1;
    const float* const group = start + (exists ? tile.group : 0) * scales.values.stride;
    const uint32_t depth = kWgrad && exists ? tile.begin : 0;
    // These warps share issue slots with the consumers' additions, so a step takes few instructions.
    const float* sources[kMostPerLane];
#pragma unroll
    for (int i = 0; i < kMostPerLane; ++i) {
      if (i >= copies) break;
      const uint32_t line = exists ? min(first + 32 * i, last) : 0;
      sources[i] =
          group + line / scales.line_run * values.row_stride + depth / scales.depth_run * values.col_stride;
    }
    int left = scales.depth_run - depth % scales.depth_run;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, stage.advance()) {
      const uint32_t target = ptx::shared_address(&scaled_memory().scales[stage.index()]) + 4 * place;
      left -= kStepDepth;
      const int64_t advance = left <= 0 ? values.col_stride : 0;
      if (left <= 0) left = scales.depth_run;
      stage.wait_until_empty();
#pragma unroll
      for (int i = 0; i < kMostPerLane; ++i) {
        if (i >= copies) break;
        ptx::cp_async_streaming<4>(target + 128 * i, sources[i], exists ? 4 : 0);
        sources[i] += advance;
      }
      ptx::cp_async_mbarrier_arrive_noinc(stage.full_barrier());
    }
  });
}

}  // namespace turnout::gemm::sm90
