// out[r] = epilogue(x[r] w[g]) for very few rows, for short sums and for any strides, computed transposed:
// the weights are the tensor cores' left operand, which they take from registers, and the rows of x are the
// right one, eight at a time.
//
// Every warp loads, dequantizes, multiplies and stores its own strips, and shares only the rows with its
// block. Several small blocks share an SM, so that some always have work while others start or end.
#pragma once

#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "gemm/device/scheduler.cuh"
#include "gemm/sm80/streaming/epilogue.cuh"
#include "gemm/sm80/streaming/weight_loader.cuh"

namespace turnout::gemm::packed::streaming {

// For a GroupWalk, which need not go past the groups of more than one tile of rows.
struct RowTiles {
  const GroupTable& groups;

  __device__ __forceinline__ GroupSpan span_at(int index) const {
    return index < groups.count ? groups.spans[index] : GroupSpan{};
  }
  __device__ __forceinline__ int count_items(const GroupSpan& span) const {
    return ceil_div(span.rows, kTileRows);
  }
  __device__ __forceinline__ bool ends_with(int /*index*/, int rows) const { return rows <= kTileRows; }

  // Under load, each read of global memory that depends on another costs microseconds.
  __device__ __forceinline__ GroupSpan find(int tile) const {
    const GroupSpan likely = span_at(tile);
    if (span_at(0).rows <= kTileRows) return likely;
    GroupWalk walk(*this);
    if (!walk.reach(tile)) return span_at(walk.state().first + kWarpSize + tile - walk.items_seen());
    const auto [span, index] = walk.locate(tile);
    return {span.group, span.begin + index * kTileRows, min(span.rows - index * kTileRows, kTileRows)};
  }
};

__device__ __forceinline__ Work find_work(const Params& params, int warp) {
  const int item = blockIdx.x / params.runs;
  const int first_tile = (blockIdx.x - item * params.runs) * params.run_length;
  const int strip_outputs = 8 * params.channel_outputs;
  const bool sums = params.source == Source::kSlots;
  const int warps = blockDim.x / kWarpSize;
  GroupSpan span;
  if (params.source == Source::kGroups) {
    span = RowTiles{params.groups}.find(item);
  } else {
    const int expert = params.token.expert_of(sums ? warp : item);
    span = sums ? GroupSpan{expert, 0, warps} : GroupSpan{expert, item, expert < 0 ? 0 : 1};
  }
  return {uniform(span.group), uniform(span.begin), uniform(span.rows),
          first_tile * params.tile_outputs + (sums ? 0 : warp * strip_outputs),
          min(params.run_length, params.tile_cols - first_tile)};
}

// The pipeline runs through all tiles, so short sums stream as long ones do. Fewer rows leave room for more
// stages.
template <typename Format>
class Run {
 public:
  __device__ __forceinline__ Run(const Params& params, const Work& work, int warp)
      : params_(params),
        work_(work),
        strip_(uniform(warp * kStripBytes)),
        rows_(uniform(blockDim.x / kWarpSize * kStripBytes)),
        stage_bytes_(stage_bytes(Format::kBits, Format::kHasOffset, blockDim.x / kWarpSize,
                                 kPlain ? blockDim.x / kWarpSize : work.rows)),
        stages_(kPlain && params.pipeline_bytes >= kPlainStages * stage_bytes_
                    ? kPlainStages
                    : min(params.pipeline_bytes / stage_bytes_, kMostStages)),
        unloaded_(work.tiles * params.steps),
        row_loader_(params, work),
        weight_loader_(params, work) {}

  __device__ __forceinline__ void run() {
    extern __shared__ __align__(128) char dynamic_shared[];
    const uint32_t first = ptx::shared_address(dynamic_shared);
    const uint32_t last = first + (stages_ - 1) * stage_bytes_;
    fill(first);
    Multiplier<Format> multiplier(params_, work_);
    uint32_t stage = first;
    uint32_t previous = last;
    StripFinisher<Format> finisher(params_, work_);
#pragma unroll 1
    for (int tile = 0; tile < work_.tiles; ++tile) {
      Accumulators accumulators = {};
      multiplier.begin();
#pragma unroll 1
      for (int step = 0; step < params_.steps; ++step) {
        wait_for_oldest();
        row_loader_.prepare(stage + rows_);
        // This step has arrived, and the last one has been read.
        kPlain ? __syncwarp() : __syncthreads();
        if (unloaded_-- > 0) {
          weight_loader_.load(previous + strip_);
          row_loader_.load(previous + rows_);
        }
        ptx::cp_async_commit_group();
        multiplier.multiply(step, stage + strip_, stage + rows_, accumulators);
        previous = stage;
        stage = stage == last ? first : stage + stage_bytes_;
      }
      finisher.finish(previous + strip_, multiplier, accumulators);
    }
  }

 private:
  static constexpr bool kPlain = Format::kBits == 16;
  static constexpr int kStripBytes = strip_bytes(Format::kBits, Format::kHasOffset);

  // The instruction takes its count only as a constant.
  __device__ __forceinline__ void wait_for_oldest() const {
    if (kPlain && stages_ == kPlainStages) return ptx::cp_async_wait_group<kPlainStages - 2>();
    ptx::cp_async_wait_group<kMostStages - 2>();
    if (stages_ == kMostStages) return;
    ptx::cp_async_wait_group<1>();
    if (stages_ == 2) ptx::cp_async_wait_group<0>();
  }

  // A product that follows another loads its first weights while that one still runs.
  __device__ __forceinline__ void fill(uint32_t first) {
    const int count = min(stages_ - 1, unloaded_);
    int weights = 0;
#pragma unroll 1
    for (int i = 0; i < stages_ - 1; ++i) {
#pragma unroll 1
      for (; weights < (params_.follows ? count : min(count, i + 1)); ++weights)
        weight_loader_.load(first + weights * stage_bytes_ + strip_);
      if (i == 0 && params_.follows) ptx::await_previous_kernel();
      if (i < count) row_loader_.load(first + i * stage_bytes_ + rows_);
      ptx::cp_async_commit_group();
    }
    unloaded_ -= count;
  }

  const Params& params_;
  const Work& work_;
  const uint32_t strip_;  // where in a stage these lie
  const uint32_t rows_;
  const int stage_bytes_;
  const int stages_;
  int unloaded_;  // steps
  RowLoader<Format> row_loader_;
  WeightLoader<Format> weight_loader_;
};

template <typename T>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 1)
    stream_weights(const __grid_constant__ Params params) {
  const int warp = uniform(warp_index());
  if (!params.follows) {
    ptx::await_previous_kernel();
    zero_other_rows(params, blockDim.x);
  }
  const Work work = find_work(params, warp);
  if (work.rows == 0) {
    if (blockIdx.x == 0) ptx::await_previous_kernel();  // the kernel must not end before that one
    return;
  }
  if (params.source == Source::kSlots) slot_sums().begin(params, work);
  if (params.bits == 16) return Run<Plain<T>>(params, work, warp).run();
  run_with_codec<Run, T>(params.format(), params, work, warp);
}

template <typename T>
void launch_kernel(void* stream, const Params& params, int64_t blocks, int warps) {
  cuda::launch(stream_weights<T>, {blocks, warps * kWarpSize, static_cast<size_t>(params.pipeline_bytes)},
               stream, params);
}

}  // namespace turnout::gemm::packed::streaming
