// FP8 codes of the columns of a tile. A warp takes 32 columns, and a thread a *patch* of 16 rows and 8
// columns. That is a run of each of those columns, with nothing to transpose.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "quant/blocks.h"

namespace turnout::quant {

inline constexpr int kLaneColumns = 8;
inline constexpr int kQuad = kWarpSize / kLaneColumns;  // the lanes that hold the same rows

using Patch = Words<16>[kRunLength];

__device__ __forceinline__ int first_row_of_lane() { return lane_index() / kQuad * kRunLength; }

// A warp's codes pass through shared memory, so that they leave in whole lines.
class StagedCodes {
 public:
  // multipliers(j) gives those of the patch's columns j and j + 1, as a pair.
  template <typename Fp8, typename Multipliers>
  __device__ __forceinline__ void put(const Patch& patch, Multipliers&& multipliers) {
#pragma unroll
    for (int j = 0; j < kLaneColumns; j += 2) {
      const uint32_t pair = multipliers(j);
      uint32_t scaled[kRunLength];
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) scaled[i] = pair_product(patch[i].words[j / 2], pair);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto value = [&](int i) { return half == 0 ? low_of(scaled[i]) : high_of(scaled[i]); };
        const auto word = [&](int i) {
          return lows_of(encode_fp8_pair<Fp8>(value(i), value(i + 1)),
                         encode_fp8_pair<Fp8>(value(i + 2), value(i + 3)));
        };
        at(lane_index() % kQuad * kLaneColumns + j + half, lane_index() / kQuad) = {word(0), word(4), word(8),
                                                                                    word(12)};
      }
    }
    __syncwarp();
  }

  // Each column becomes a line of `length` codes, a multiple of a run. So is `lines`, of those that exist.
  __device__ __forceinline__ void store(uint8_t* to, int64_t pitch, int lines, int length) {
    const int run = lane_index() % kRunsPerTile;
    const int first = lane_index() / kRunsPerTile;
    if (run * kRunLength >= length) lines = 0;
    to += first * pitch + run * kRunLength;
#pragma unroll
    for (int line = 0; line < kWarpSize; line += 4, to += 4 * pitch)
      ptx::st_streaming_if(line < lines, to, at(first + line, run));
  }

 private:
  __device__ __forceinline__ uint4& at(int column, int run) {
    return runs_[column][run ^ (column / kLaneColumns * 2)];
  }

  uint4 runs_[kWarpSize][kRunsPerTile];
};

}  // namespace turnout::quant
