// The warps that fetch what belongs to the weights. None of them waits for x.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "gemm/sm90/packed/pipeline.cuh"

namespace turnout::gemm::packed::sm90 {

template <typename Sizes>
__device__ __forceinline__ void load_codes(const Launch& launch, const Job& job, PipelineState& stages) {
  const Params& params = launch.products[job.product];
  // Interleaved gates and ups lie in a stage as they do in their weight.
  const int first_line = line_of(params, job.tile, 0, 0).index;
  const int lines[2] = {first_line, params.lines_per_output == 2 ? first_line + params.half_channels
                                                                 : line_of(params, job.tile, 1, 0).index};
  const bool reads_once = launch.whole_lines[job.product] && job.group_rows <= launch.tile_rows;
  const auto load_step = [&](int step) {
    Stage<Sizes>& stage = stage_at<Sizes>(launch, stages);
    const uint32_t full = stages.barrier(shared_memory().stage_full);
    ptx::mbarrier_arrive_expect_tx(full, 2 * params.half_channels * kStepBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t target = ptx::shared_address(
          stage.codes[half * (params.lines_per_output == 2 ? params.half_channels : kHalfChannels)]);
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
template <typename Sizes>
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
    const int steps = ceil_div(static_cast<int>(params.x.matrix.cols), Sizes::kStepElements);
    const int run = launch.run_lengths[product];
    GroupWalk walk(TileGrid{launch.groups(), launch.tile_rows, ceil_div(params.tile_cols, run)});
    counter.for_each_item(walk, [&](const GroupItem& item) {
      Job job{walk.work().tile_of(item), product, item.span.rows, steps};
      const int end = min((job.tile.col + 1) * run, params.tile_cols);
#pragma unroll 1
      for (job.tile.col *= run; job.tile.col < end; ++job.tile.col) {
        post(job);
        load_codes<Sizes>(launch, job, stages);
        jobs.wait_for_last_phase(shared.job_free);
      }
    });
  }
  post({});
  counter.retire();
}

template <typename Sizes>
__device__ __forceinline__ void load_scales(const Launch& launch) {
  constexpr int kRuns = kChannels / kWarpSize;
  SharedMemory& shared = shared_memory();
  PipelineState stages(launch.stages);
  for_each_job(launch, [&](const Job& job, const Params& params) {
    const int group = uniform(job.tile.group);
    const int steps = uniform(job.steps);
    ScaleCopier<StepScales<Sizes::kBits>, kRuns> copier;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Line line = line_of(params, job.tile, run / 2, run % 2 * kWarpSize + lane_index());
      copier.aim(run, params.halves[run / 2].scales, group, line.index);
      // A short tile would not cover the epilogue's trip to DRAM.
      if (params.epilogue.bias) ptx::prefetch_l2_if(true, bias_at(params.epilogue.bias, group, line.column));
    }
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stages.advance()) {
      stages.wait_for_last_phase(shared.stage_empty);
      copier.copy(params.halves[0].scales, params.halves[1].scales, group, step, Sizes::kStepElements,
                  ptx::shared_address(stage_at<Sizes>(launch, stages).scales));
      ptx::cp_async_mbarrier_arrive_noinc(stages.barrier(shared.stage_full));
    }
  });
}

}  // namespace turnout::gemm::packed::sm90
