// A tile's sum with wgmma, for 16 or 32 rows. A warp reads each piece while it dequantizes the one before,
// and that one's wgmmas run while it dequantizes the next: with two such warps to a scheduler, nothing else
// would hide those latencies.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "gemm/sm90/packed/stage_reader.cuh"

namespace turnout::gemm::packed::sm90 {

template <typename Format, int kRows>
struct TallSum {
  float accumulators[kRows / 2] = {};
  Mantissa mantissas[2];

  __device__ __forceinline__ void multiply(StageReader<Format>& reader, const LaneLines<Format>& lines,
                                           int steps) {
    uint32_t last_empty = 0;  // the barrier of the last step's stage
    Pieces first = reader.read_first(lines, 0);
#pragma unroll 1
    for (int step = 1; step <= steps; ++step) {
      const uint64_t x = ptx::matrix_descriptor(reader.rows(), 0, sizeof(EightRows<typename Format::Sizes>));
      const Pieces second = reader.read_second(lines, step - 1, first);
      multiply_quad<0>(first, x, reader.format());
      ptx::mbarrier_arrive_if(last_empty != 0 && lane_index() == 0, last_empty);
      last_empty = reader.empty_barrier();
      reader.advance();
      if (step < steps) first = reader.read_first(lines, step);
      multiply_quad<1>(second, x, reader.format());
    }
    cute::warpgroup_wait<0>();
    ptx::pin(accumulators);
    ptx::mbarrier_arrive_if(lane_index() == 0, last_empty);
  }

 private:
  // Returns once all earlier wgmmas have retired.
  template <int kQuad>
  __device__ __forceinline__ void multiply_quad(const Pieces& pieces, uint64_t x,
                                                const quant::Format& format) {
    constexpr int kOctets = Format::kOctets;
    const auto& scales = pieces.scales;
    uint32_t pairs[kOctets][2][4];
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i)
      Format::dequantize(pieces.codes[i % 2], i / 2, scales[i % 2], format, pairs[i / 2][i % 2]);
    if (Format::kMayBeUnusual && __any_sync(kAllLanes, Format::is_unusual(scales[0], format) ||
                                                           Format::is_unusual(scales[1], format))) {
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i)
        Format::mend(pieces.codes[i % 2], i / 2, scales[i % 2], format, pairs[i / 2][i % 2]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) ptx::pin(pairs[i / 2][i % 2]);
    if constexpr (Format::kHasMantissas && kQuad == 0) {
      const float ratios[2] = {mantissas[0].move_to(scales[0].scale), mantissas[1].move_to(scales[1].scale)};
      cute::warpgroup_wait<0>();
      ptx::pin(accumulators);
      scale_columns(accumulators, ratios[0], ratios[1]);
      ptx::pin(accumulators);
    }

    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const auto& [low, high] = pairs[i / 2];
      const int pair = i % 2 * 2;
      const int k = 2 * kOctets * kQuad + i;  // in runs of 16. Descriptors count in 16 bytes.
      ptx::wgmma_from_registers<typename Format::Value>(
          accumulators, {low[pair], high[pair], low[pair + 1], high[pair + 1]}, x + k / 4 * 64 + k % 4 * 2);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
  }
};

}  // namespace turnout::gemm::packed::sm90
