// The warps that copy the rows of x into the stages. The copy goes through registers, since it puts the
// elements in the order in which the consumers dequantize the weights. The warps take turns, a step each,
// which hides the latency of the loads.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "gemm/rounding.h"
#include "gemm/sm90/packed/pipeline.cuh"

namespace turnout::gemm::packed::sm90 {

// Eight lanes hold a row's block of 128.
__device__ __forceinline__ void round_block(uint4 (&octets)[2]) {
  float values[2][8];
  float amax = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    cuda::unpack_vector<BFloat16>(octets[half], values[half]);
#pragma unroll
    for (const float value : values[half]) amax = quant::update_amax(amax, value);
  }
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2)
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  const BlockRounding rounding(amax);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) rounding.round(values[half][i], values[half][i + 1]);
    octets[half] = cuda::pack_vector<BFloat16>(values[half]);
  }
}

// A *unit* is the same octet of four consecutive pieces. Four lanes load it, and stmatrix turns it into four
// consecutive chunks. A warp moves eight units at a time: all those of four pieces, in 2 or 4 rows.
template <typename Sizes, bool kLow>
class RowCopier {
 public:
  __device__ __forceinline__ RowCopier(const SortedRows& x, const Tile& tile, bool rounds)
      : start_(static_cast<const uint16_t*>(x.matrix.data) + lane_element()),
        row_stride_(static_cast<uint32_t>(x.matrix.row_stride)),
        depth_(static_cast<int>(x.matrix.cols)),
        rows_(uniform(tile.rows)),
        rounds_(rounds),
        source_(x.source_row(tile.first_row + min(lane_index(), rows_ - 1))) {}

  __device__ __forceinline__ void copy(int step, const PipelineState& stages, EightRows<Sizes>* to) const {
    const uint16_t* start = start_ + step * Sizes::kStepElements;
    const int left = depth_ - step * Sizes::kStepElements;
    if (left >= Sizes::kStepElements) {
      copy_rows(start, stages, to, [](int /*offset*/) { return true; });
    } else {
      copy_rows(start, stages, to, [&](int offset) { return lane_element() + offset < left; });
    }
    if (!kLow) ptx::fence_proxy_async();
    __syncwarp();
    stages.arrive_once(shared_memory().stage_full);
  }

 private:
  static constexpr int kRowsAtOnce = 8 / Sizes::kOctets;
  static constexpr int kMovesPerQuad = 4 / kRowsAtOnce;  // for four rows, and one half of a step
  static constexpr int kQuads =
      kLow ? kLowRows / 4 : 8 / kMovesPerQuad;  // whose loads are in flight together
  static constexpr int kHalfStep = Sizes::kStepElements / 2;

  // Unit u of a move. Rows are spread over their quad, and the last two of four octets swap neighbouring
  // chunks, so that the eight units lie in different banks.
  __device__ __forceinline__ static uint32_t row_of(uint32_t unit) {
    return unit / Sizes::kOctets * kMovesPerQuad;
  }
  __device__ __forceinline__ static uint32_t octet_of(uint32_t unit) { return unit % Sizes::kOctets; }
  __device__ __forceinline__ static uint32_t loaded_unit() { return lane_index() / 4; }
  __device__ __forceinline__ static int lane_element() {
    return lane_index() % 4 * Sizes::kPieceElements + octet_of(loaded_unit()) * 8;
  }

  // Rows that the tile lacks reach only accumulators that are never stored.
  __device__ __forceinline__ void copy_rows(const uint16_t* start, const PipelineState& stages,
                                            EightRows<Sizes>* to, auto exists) const {
#pragma unroll 1
    for (int first = 0; first < (kLow ? 1 : rows_); first += 4 * kQuads) {
      uint4 octets[kQuads][kMovesPerQuad][2];
#pragma unroll
      for (int quad = 0; quad < kQuads && (quad == 0 || first + 4 * quad < rows_); ++quad) {
#pragma unroll
        for (int move = 0; move < kMovesPerQuad; ++move) {
          const uint32_t source =
              __shfl_sync(kAllLanes, source_, first + 4 * quad + move + row_of(loaded_unit()));
          const uint16_t* row = start + uint64_t{source} * row_stride_;
#pragma unroll
          for (int half = 0; half < 2; ++half)
            octets[quad][move][half] = exists(half * kHalfStep)
                                           ? __ldcg(reinterpret_cast<const uint4*>(row + half * kHalfStep))
                                           : uint4{};
        }
      }
      if (first == 0) stages.wait_for_last_phase(shared_memory().stage_empty);
#pragma unroll
      for (int quad = 0; quad < kQuads && (quad == 0 || first + 4 * quad < rows_); ++quad) {
        if constexpr (Sizes::kBits == 8) {
          if (rounds_) round_block(octets[quad][0]);
        }
#pragma unroll
        for (int i = 0; i < 2 * kMovesPerQuad; ++i)
          store(octets[quad][i / 2][i % 2], 4 * quad + i / 2, i % 2, to + first / 8);
      }
    }
  }

  __device__ __forceinline__ static void store(const uint4& octet, uint32_t first_row, int half,
                                               EightRows<Sizes>* to) {
    const uint4 pairs = pair_up<Sizes::kBits>(octet, octet_of(loaded_unit()) >= 2);
    const uint32_t unit = lane_index() % 8;  // whose chunk this lane gives the address of
    const uint32_t chunk =
        4 * (half * Sizes::kOctets + octet_of(unit)) + (lane_index() / 8 ^ octet_of(unit) / 2);
    const uint32_t row = first_row % 8 + row_of(unit);
    ptx::stmatrix_x4<false>(ptx::shared_address(&to[first_row / 8][chunk / 8][row][chunk % 8 ^ row]), pairs.x,
                            pairs.y, pairs.z, pairs.w);
  }

  const uint16_t* const start_;
  const uint32_t row_stride_;
  const int depth_;
  const int rows_;
  const bool rounds_;
  const int source_;  // of row l
};

// A warp tells a stage's phases apart only if it has no more warps to wait for than there are stages.
template <typename Sizes, bool kLow>
__device__ __forceinline__ void load_rows(const Launch& launch, int warp) {
  PipelineState stages(launch.stages);
  for (int i = 0; i < warp; ++i) stages.advance();
  int step = warp;
  for_each_job(launch, [&](const Job& job, const Params& params) {
    const int steps = uniform(steps_of(job.quads));
    if (step < steps) {
      const RowCopier<Sizes, kLow> copier(params.x, job.tile, launch.rounds_rows[job.product]);
      if (job.product == 1)
        await_group(launch.groups(), job.tile.group, kEpilogueWarps * job.group_rows,
                    launch.products[0].tile_cols);
#pragma unroll 1
      for (; step < steps; step += kRowWarps) {
        copier.copy(step, stages, rows_at<Sizes>(launch, stages));
#pragma unroll
        for (int i = 0; i < kRowWarps; ++i) stages.advance();
      }
    }
    step -= steps;
  });
}

}  // namespace turnout::gemm::packed::sm90
