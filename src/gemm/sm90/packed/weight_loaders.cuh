// The warps that fetch what belongs to the weights. None of them waits for x.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "gemm/sm90/packed/pipeline.cuh"

namespace turnout::gemm::packed::sm90 {

template <typename Format>
__device__ __forceinline__ void load_codes(const Launch& launch, const Job& job, PipelineState& stages) {
  const Params& params = launch.products[job.product];
  // Interleaved gates and ups lie in a stage as they do in their weight.
  const int first_line = line_of(params, job.tile, 0, 0).index;
  const int lines[2] = {first_line, params.lines_per_output == 2 ? first_line + kHalfChannels
                                                                 : line_of(params, job.tile, 1, 0).index};
  const bool reads_once = launch.whole_lines[job.product] && job.group_rows <= launch.tile_rows;
  const auto load_step = [&](int step) {
    Stage<Format>& stage = stage_at<Format>(launch, stages);
    const uint32_t full = stages.barrier(shared_memory().stage_full);
    ptx::mbarrier_arrive_expect_tx(full, sizeof(stage.codes));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t target = ptx::shared_address(stage.codes[half * kHalfChannels]);
      const int3 at{step * cuda::kBoxSide, lines[half], job.tile.group};
      if (reads_once) {
        ptx::tma_load_streaming(target, launch.maps[job.product][half], at, full);
      } else {
        ptx::tma_load(target, launch.maps[job.product][half], at, full);
      }
    }
  };
#pragma unroll 1
  for (int step = 0; step < job.steps; ++step, stages.advance()) {
    stages.wait_for_last_phase(shared_memory().stage_empty);
    if (ptx::elect_sync()) load_step(step);
  }
}

// A block draws a tile only once it has asked for all of its last tile, so that none waits in a busy block.
template <typename Format>
__device__ __forceinline__ void draw_and_load_codes(const Launch& launch) {
  SharedMemory& shared = shared_memory();
  PipelineState jobs(launch.tiles_ahead);
  PipelineState stages(launch.stages);
  const auto post = [&](const Job& job) {
    if (lane_index() == 0) shared.jobs[jobs.index()] = job;
    jobs.arrive_once(shared.job_posted);
    jobs.advance();
  };
  TileCounter counter(launch.groups(), gridDim.x);
#pragma unroll 1
  for (int product = 0; product < launch.product_count; ++product) {
    const Params& params = launch.products[product];
    const int steps = ceil_div(static_cast<int>(params.x.matrix.cols), Format::kStepElements);
    GroupWalk walk(TileGrid{launch.groups(), launch.tile_rows, params.tile_cols});
    counter.for_each_item(walk, [&](const GroupItem& item) {
      Job job{walk.work().tile_of(item), product, item.span.rows, steps,
              static_cast<uint8_t>(params.lines_per_output)};
#pragma unroll
      for (int half = 0; half < 2 && Format::kMayBeSkewed; ++half) {
        job.first_skew[half] = scale_skew<Format>(scales_of(params, job.tile, half, 0));
        job.skew_step[half] = params.halves[half].scales.per_line * params.lines_per_output;
      }
      post(job);
      load_codes<Format>(launch, job, stages);
      jobs.wait_for_last_phase(shared.job_free);
    });
  }
  post({});
  counter.retire();
}

template <typename Format>
__device__ __forceinline__ void load_scales(const Launch& launch) {
  constexpr int kWords = Format::kBits == 4 ? kScaleWords : (Format::kScalesSteps ? 1 : 2);
  SharedMemory& shared = shared_memory();
  PipelineState stages(launch.stages);
  for_each_job(launch, [&](const Job& job, const Params& params) {
    ScaleLoader<Format, kWarpSize, kWords> loader(params, job.tile);
#pragma unroll 1
    for (int steps = uniform(job.steps); steps > 0; --steps, stages.advance()) {
      stages.wait_for_last_phase(shared.stage_empty);
      loader.load_next(ptx::shared_address(stage_at<Format>(launch, stages).scales));
      ptx::cp_async_mbarrier_arrive_noinc(stages.barrier(shared.stage_full));
    }
  });
}

}  // namespace turnout::gemm::packed::sm90
