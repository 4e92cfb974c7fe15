// The warps that fetch what belongs to the weights. None of them waits for x.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "gemm/sm90/packed/pipeline.cuh"

namespace turnout::gemm::packed::sm90 {

// A loader's place among the stages. A block's first rows and scales would arrive behind all the codes that
// it has asked for. So it asks for few until the first stage is full, unless its rows have to wait anyway.
class LoaderStages : public PipelineState {
 public:
  __device__ __forceinline__ explicit LoaderStages(const Launch& launch)
      : PipelineState(launch.stages), pause_(launch.token_out ? -1 : kFirstSteps) {}

  __device__ __forceinline__ void wait_until_empty() {
    if (index() == pause_) {
      ptx::mbarrier_wait(ptx::shared_address(shared_memory().stage_full), 0);
      pause_ = -1;
    }
    wait_for_last_phase(shared_memory().stage_empty);
  }

 private:
  static constexpr int kFirstSteps = 3;
  static_assert(kFirstSteps < kRowWarps);

  int pause_;
};

template <typename Sizes>
__device__ __forceinline__ void load_codes(const Launch& launch, const Job& job, LoaderStages& stages) {
  const Params& params = launch.products[job.product];
  // Interleaved gates and ups lie in a stage as they do in their weight.
  const int first_line = line_of(params, job.tile, 0, 0).index;
  const int lines[2] = {first_line, params.lines_per_output == 2 ? first_line + params.channels
                                                                 : line_of(params, job.tile, 1, 0).index};
  const bool reads_once = launch.whole_lines[job.product] && job.group_rows <= launch.tile_rows;
  const auto load_step = [&](int step) {
    Stage<Sizes>& stage = stage_at<Sizes>(launch, stages);
    const uint32_t full = stages.barrier(shared_memory().stage_full);
    ptx::mbarrier_arrive_expect_tx(full, 2 * params.channels * kStepBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t target = ptx::shared_address(
          stage.codes[half * (params.lines_per_output == 2 ? params.channels : kChannels)]);
      const int3 at{step * cuda::kBoxSide, lines[half], job.tile.group};
      if (reads_once) {
        ptx::tma_load_streaming(target, launch.maps[job.product][half], at, full);
      } else {
        ptx::tma_load(target, launch.maps[job.product][half], at, full);
      }
    }
  };
#pragma unroll 1
  for (int step = 0; step < steps_of(job.quads); ++step, stages.advance()) {
    stages.wait_until_empty();
    if (ptx::elect_sync()) load_step(step);
  }
}

// A block draws a tile only once it has asked for all of its last tile, so that none waits in a busy block.
template <typename Sizes, bool kLow>
__device__ __forceinline__ void draw_and_load_codes(const Launch& launch) {
  SharedMemory& shared = shared_memory();
  PipelineState jobs(launch.tiles_ahead);
  LoaderStages stages(launch);
  const auto post = [&](const Job& job) {
    if (lane_index() == 0) shared.jobs[jobs.index()] = job;
    jobs.arrive_once(shared.job_posted);
    jobs.advance();
  };
  const auto load_run = [&](Job job) {
    const Params& params = launch.products[job.product];
    const int run = launch.run_lengths[job.product];
    const int end = min((job.tile.col + 1) * run, params.tile_cols);
    job.quads = ceil_div(params.depth(), Sizes::kQuadElements);
#pragma unroll 1
    for (job.tile.col *= run; job.tile.col < end; ++job.tile.col) {
      post(job);
      load_codes<Sizes>(launch, job, stages);
      jobs.wait_for_last_phase(shared.job_free);
    }
  };
  if (kLow && launch.has_one_token()) {
    const int slot = blockIdx.x / launch.runs;
    const int expert = uniform(launch.token.expert_of(slot));
    if (expert >= 0)
      load_run({.tile = {expert, slot, 1, static_cast<int>(blockIdx.x) % launch.runs}, .group_rows = 1});
    return post({});
  }
  TileCounter counter(launch.groups(), gridDim.x);
#pragma unroll 1
  for (int product = 0; product < launch.product_count; ++product) {
    const Params& params = launch.products[product];
    GroupWalk walk(
        TileGrid{launch.groups(), launch.tile_rows, ceil_div(params.tile_cols, launch.run_lengths[product])});
    counter.for_each_item(
        walk, [&](const GroupItem& item) { load_run({walk.work().tile_of(item), product, item.span.rows}); });
  }
  post({});
  counter.retire();
}

template <typename Sizes>
__device__ __forceinline__ void load_scales(const Launch& launch) {
  constexpr int kRuns = kLines / kWarpSize;
  SharedMemory& shared = shared_memory();
  LoaderStages stages(launch);
  for_each_job(launch, [&](const Job& job, const Params& params) {
    const int group = uniform(job.tile.group);
    const int steps = uniform(steps_of(job.quads));
    ScaleCopier<StepScales<Sizes::kBits>, kRuns> copier;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Line line = line_of(params, job.tile, run / 2, run % 2 * kWarpSize + lane_index());
      copier.aim(run, params.halves[run / 2].scales, group, line.index);
      // A short tile would not cover the epilogue's trip to DRAM.
      if (params.epilogue.bias) ptx::prefetch_l2_if(true, bias_at(params.epilogue.bias, group, line.column));
    }
    const WeightScales& first = params.halves[0].scales;
    const WeightScales& second = params.halves[1].scales;
    int step = 0;
    const auto copy_until = [&](int end, auto&& copy) {
#pragma unroll 1
      for (; step < end; ++step, stages.advance()) {
        stages.wait_until_empty();
        copy(ptx::shared_address(stage_at<Sizes>(launch, stages).scales));
        ptx::cp_async_mbarrier_arrive_noinc(stages.barrier(shared.stage_full));
      }
    };
    // This warp's instructions hold up the two consumers that share its scheduler, and so the whole block.
    const int whole_steps =
        min(steps, min(first.scales.whole_steps(group), second.scales.whole_steps(group)));
    const auto copy_the_rest = [&]<bool kHasZeroPoints>() {
      copy_until(steps, [&](uint32_t table) {
        copier.template copy<kHasZeroPoints>(first, second, group, step, Sizes::kStepElements, table);
      });
    };
    if (Sizes::kBits == 4 && first.format.has_zero_points) {
      const auto lines = copier.lines(first, second, group);
      copy_until(
          min(whole_steps, min(first.zero_points.whole_steps(group), second.zero_points.whole_steps(group))),
          [&](uint32_t table) { copier.copy(lines, first, second, step * Sizes::kStepElements, table); });
      return copy_the_rest.template operator()<true>();
    }
    if (steps > 2) {
      const auto sources = copier.sources();
      copy_until(whole_steps, [&](uint32_t table) {
        copier.copy(sources, first.scales, second.scales, step * Sizes::kStepElements, table);
      });
    }
    copy_the_rest.template operator()<false>();
  });
}

}  // namespace turnout::gemm::packed::sm90
