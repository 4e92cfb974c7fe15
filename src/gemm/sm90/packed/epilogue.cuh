// The two warps that run the epilogue while the consumers go on to the next tile. A thread has one channel.
#pragma once

#include "gemm/sm90/packed/pipeline.cuh"

namespace turnout::gemm::packed::sm90 {

template <typename T>
__device__ __forceinline__ void finish_tiles(const Launch& launch) {
  constexpr int kRowsAtOnce = 4;
  SharedMemory& shared = shared_memory();
  const int channel = threadIdx.x % kChannels;
  PipelineState handed(1);
  for_each_job(launch, [&](const Job& job, const Params& params) {
    const Tile tile{job.tile.group, job.tile.first_row, uniform(job.tile.rows), job.tile.col};
    const Family family = params.format().family;
    const bool has_global = family == Family::kNvFp4 && !params.adapter;
    StoredColumn<Codec<Family::kNvFp4, T>> stored[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Line line = line_of(params, tile, half, channel);
      stored[half].load_bias(params.epilogue.bias, tile.group, line.column, !params.adapter);
      if (has_global) stored[half].load_global(params.halves[half].scales, tile.group, line.index, true);
    }
    finish_channels<T>(params, tile, channel, [&](auto&& finish_row) {
      const auto factor = [&](int half) {
        if (has_global) return stored[half].factor(params.halves[half].scales);
        return params.adapter ? 1.0F : shortfall<T>(family);
      };
      const float2 factors{factor(0), factor(1)};
      const float2 biases{stored[0].bias(params.epilogue.bias), stored[1].bias(params.epilogue.bias)};
#pragma unroll 1
      for (int first = 0; first < tile.rows; first += kRowsAtOnce) {
        if (first == 0) handed.wait(shared.accumulators_full);
        const RowAccumulators* rows = shared.accumulators + first;
        float2 accumulators[kRowsAtOnce];
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i)
          accumulators[i] = {fmaf(rows[i][channel], factors.x, biases.x),
                             fmaf(rows[i][channel + kChannels], factors.y, biases.y)};
        if (first + kRowsAtOnce >= tile.rows) {
          __syncwarp();
          handed.arrive_once(shared.accumulators_empty);
          handed.advance();
        }
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) finish_row(first + i, accumulators[i]);
      }
    });
    __syncwarp();
    if (job.product + 1 < launch.product_count && lane_index() == 0)
      report_rows(launch.groups(), tile.group, tile.rows);
  });
}

}  // namespace turnout::gemm::packed::sm90
