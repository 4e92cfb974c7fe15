// The two warps that run the epilogue while the consumers go on to the next tile. A thread has one channel of
// each half.
#pragma once

#include "gemm/sm90/packed/pipeline.cuh"

namespace turnout::gemm::packed::sm90 {

template <typename T>
__device__ __forceinline__ void finish_tiles(const Launch& launch) {
  constexpr int kRowsAtOnce = 4;
  SharedMemory& shared = shared_memory();
  const int channel = threadIdx.x % kHalfChannels;
  PipelineState handed(1);
  for_each_job(launch, [&](const Job& job, const Params& params) {
    const Tile tile{job.tile.group, job.tile.first_row, uniform(job.tile.rows), job.tile.col};
    finish_channels<T>(params, tile, channel, [&](auto&& finish_row) {
#pragma unroll 1
      for (int first = 0; first < tile.rows; first += kRowsAtOnce) {
        if (first == 0) handed.wait(shared.accumulators_full);
        const RowAccumulators* rows = shared.accumulators + first;
        float2 accumulators[kRowsAtOnce];
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i)
          accumulators[i] = {rows[i][channel], rows[i][channel + kHalfChannels]};
        if (first + kRowsAtOnce >= tile.rows) {
          handed.arrive(shared.accumulators_empty);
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
