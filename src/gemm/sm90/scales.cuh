// The scales of a scaled product. Two warps copy those of each K step, one for each row and column of the
// tile, into the stage's share of shared memory. If the rows of A are gathered, those warps copy them too.
#pragma once

#include "gemm/sm90/backend.h"
#include "gemm/sm90/loaders.cuh"

namespace turnout::gemm::sm90 {

// Offsets in the block's shared memory. The consumers' staging memory holds half a tile of results, and the
// scales of each stage's rows. Those of its boxes of B lie in the padding at the end. A whole tile of
// results, or a scale for each column, takes the place of the last stage.
inline constexpr int kResultBoxBytes = kWarpRows * kBoxSide * 2;
inline constexpr int kHalfResultBytes = 2 * kResultBoxBytes;  // of one warp
inline constexpr int kHalfResultsAt = offsetof(SharedMemory, staging);
inline constexpr int kWholeResultsAt = kScaledOperandBoxes * kBoxBytes;

__device__ constexpr uint32_t row_scales_at(int stage) {
  return kHalfResultsAt + kConsumerWarps * kHalfResultBytes + 4 * kTileM * stage;
}
__device__ constexpr uint32_t box_scales_at(int stage) {
  return sizeof(SharedMemory) - 16 * kMaxScaledStages + 16 * stage;
}
// In the order of column_place().
__device__ constexpr uint32_t column_scales_at(int stage) { return kWholeResultsAt + 4 * kWideTileN * stage; }

static_assert(kWholeResultsAt + kConsumerWarps * 2 * kHalfResultBytes <= row_scales_at(0));
static_assert(row_scales_at(kMaxScaledStages) <= offsetof(SharedMemory, tiles));
static_assert(offsetof(SharedMemory, tile_empty) + sizeof(SharedMemory::tile_empty) <= box_scales_at(0));

// In place of the scale of the first box of a half whose columns differ. Adding them takes twice the
// instructions.
inline constexpr uint32_t kScaledByColumn = UINT32_MAX;

__device__ __forceinline__ uint32_t shared_at(uint32_t offset) {
  return ptx::shared_address(&shared_memory()) + offset;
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
    // Rows after the group's last read the first token, and are not stored.
    BoxRows rows = BoxRows::slots(params, tile.m + box * kBoxSide, tile.end).tokens(params);
    BoxRows vectors;  // of 16 bytes, before each row's codes
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows.held[half] == UINT32_MAX) rows.held[half] = 0;
      vectors.held[half] = rows.held[half] * static_cast<uint32_t>(params.gathered.row_stride / 8);
    }
    const float* weight_scale = of_weights.at(tile.group, min(box_column(params, tile), params.n - 1), 0);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, stage.advance()) {
      const BoxChunks chunks(params.gathered, step * kTileK);
      const uint32_t scales = shared_at(row_scales_at(stage.index()));
      stage.wait_until_empty();
      if (needed) {
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
          ptx::cp_async_or_zero(chunks.target(stage.box(box), i),
                                ptx::mad_wide(vectors[i], 16, chunks.source(0)), chunks.exist());
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int row = box * kBoxSide + 32 * half + lane_index() % 8 * 4 + lane_index() / 8;
          const void* source = ptx::mad_wide(rows.held[half], 4 * static_cast<uint32_t>(of_tokens.row_stride),
                                             static_cast<const float*>(of_tokens.data) + step);
          ptx::cp_async_streaming<4>(scales + 4 * row, source, 4);
        }
      }
      if (box == 1 && lane_index() < kWideTileN / kBoxSide)
        ptx::cp_async_streaming<4>(shared_at(box_scales_at(stage.index())) + 4 * lane_index(), weight_scale,
                                   4);
      weight_scale += of_weights.values.first.col_stride;
      ptx::cp_async_mbarrier_arrive_noinc(stage.full_barrier());
    }
  });
}

// Where the scales of a tile's lines lie, step after step. `kStepDepth` is in the operands' own elements.
template <bool kWgrad, int kStepDepth>
class ScaleWalk {
 public:
  __device__ __forceinline__ ScaleWalk(const Scales& scales, const Tile& tile, int last_line)
      : scales_(scales),
        exists_(tile.end > tile.begin && tile.height > 0),
        last_line_(exists_ ? last_line : 0) {
    const uint32_t depth = kWgrad && exists_ ? tile.begin : 0;
    start_ = (scales.values ? static_cast<const float*>(scales.values.first.data) : &kUnitScale) +
             (exists_ ? tile.group : 0) * scales.values.stride + depth / scales.depth_run * step();
    left_ = scales.depth_run - depth % scales.depth_run;
  }

  __device__ __forceinline__ bool exists() const { return exists_; }
  __device__ __forceinline__ int64_t step() const { return scales_.values.first.col_stride; }
  // Lines that do not exist get the scale of the last that does.
  __device__ __forceinline__ uint32_t place_of(int line) const {
    return static_cast<uint32_t>(min(line, last_line_)) / scales_.line_run *
           static_cast<uint32_t>(scales_.values.first.row_stride);
  }
  __device__ __forceinline__ const float* at(uint32_t place) const {
    return static_cast<const float*>(ptx::mad_wide(place, 4, start_));
  }
  __device__ __forceinline__ void advance() {
    if ((left_ -= kStepDepth) > 0) return;
    left_ = scales_.depth_run;
    start_ += step();
  }

 private:
  const Scales& scales_;
  const bool exists_;
  const int last_line_;
  const float* start_;
  int left_;
};

// Of the rows, or of the boxes of B.
template <typename Walk, bool kOfRows>
__device__ __forceinline__ void copy_scales(const Params& params) {
  constexpr int kCopies = kOfRows ? kTileM / kWarpSize : 1;
  StagePipeline stage(params);
  TileQueue(params).for_each([&](const Tile& tile) {
    Walk walk(kOfRows ? params.a_scales : params.b_scales, tile,
              (kOfRows ? tile.m + tile.height : params.n) - 1);
    uint32_t places[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      places[i] = walk.place_of(kOfRows ? tile.m + kWarpSize * i + lane_index() : box_column(params, tile));
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, stage.advance(), walk.advance()) {
      const uint32_t target =
          shared_at(kOfRows ? row_scales_at(stage.index()) : box_scales_at(stage.index())) + 4 * lane_index();
      stage.wait_until_empty();
#pragma unroll
      for (int i = 0; i < kCopies && (kOfRows || lane_index() < kWideTileN / kBoxSide); ++i)
        ptx::cp_async_streaming<4>(target + 4 * kWarpSize * i, walk.at(places[i]), walk.exists() ? 4 : 0);
      ptx::cp_async_mbarrier_arrive_noinc(stage.full_barrier());
    }
  });
}

// Where each column has a scale, this warp finds the halves in which all are the same. Its loads block it, so
// it has L2 fetch a wgrad's scales some steps ahead.
template <typename Walk, bool kWgrad>
__device__ __forceinline__ void compare_scales(const Params& params) {
  constexpr int kPerHalf = kNarrowTileN / kWarpSize;
  constexpr int kAhead = kWgrad ? 3 : 0;
  StagePipeline stage(params);
  TileQueue(params).for_each([&](const Tile& tile) {
    Walk walk(params.b_scales, tile, params.n - 1);
    const uint32_t sector = walk.place_of(tile.n + 8 * lane_index());
    const auto prefetch = [&](int step, int ahead) {
      ptx::prefetch_l2_if(step + ahead < tile.steps && params.b_scales.depth_run == kScaleBlock,
                          walk.at(sector) + ahead * walk.step());
    };
#pragma unroll
    for (int ahead = 0; ahead < kAhead; ++ahead) prefetch(0, ahead);
    uint32_t places[2 * kPerHalf];
#pragma unroll
    for (int i = 0; i < 2 * kPerHalf; ++i) places[i] = walk.place_of(tile.n + kWarpSize * i + lane_index());
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, stage.advance(), walk.advance()) {
      uint32_t own[2 * kPerHalf];
#pragma unroll
      for (int i = 0; i < 2 * kPerHalf; ++i)
        own[i] = walk.exists() ? __float_as_uint(__ldca(walk.at(places[i]))) : 0;
      if (kWgrad) prefetch(step, kAhead);
      const auto common = [&](const uint32_t* half) {
        const uint32_t first = uniform(half[0]);
        const uint32_t others = (half[0] ^ first) | (half[1] ^ first) | (half[2] ^ first) | (half[3] ^ first);
        return __any_sync(kAllLanes, others != 0) ? kScaledByColumn : first;
      };
      const uint32_t first = common(own);
      const uint32_t second = common(own + kPerHalf);
      stage.wait_until_empty();
      ptx::st_shared<uint32_t>(shared_at(box_scales_at(stage.index())) + lane_index() % 4 * 4,
                               lane_index() % 4 < 2 ? first : second);
      if (first == kScaledByColumn || second == kScaledByColumn) {
        const uint32_t target = shared_at(column_scales_at(stage.index())) + 4 * column_place(lane_index());
#pragma unroll
        for (int i = 0; i < 2 * kPerHalf; ++i) ptx::st_shared<uint32_t>(target + 4 * kWarpSize * i, own[i]);
      }
      ptx::mbarrier_arrive(stage.full_barrier());
    }
  });
}

template <bool kWgrad, int kStepDepth>
__device__ __forceinline__ void load_scales(const Params& params, bool of_a) {
  using Walk = ScaleWalk<kWgrad, kStepDepth>;
  if constexpr (!kWgrad && kStepDepth == kScaleBlock) {
    if (params.gathered) return gather_scaled_rows(params, of_a ? 0 : 1);
  }
  if (of_a) return copy_scales<Walk, true>(params);
  if (!params.column_scales) return copy_scales<Walk, false>(params);
  compare_scales<Walk, kWgrad>(params);
}

}  // namespace turnout::gemm::sm90
