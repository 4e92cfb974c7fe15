// The two warpgroups that dequantize and multiply. Lane 4g + q of a warp has one channel of each half, and
// pieces q and q + 4 of their lines. It reads each piece while it dequantizes the one before, and that one's
// wgmmas run while it dequantizes the next: with two such warps to a scheduler, nothing else would hide those
// latencies.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "gemm/sm90/packed/pipeline.cuh"

namespace turnout::gemm::packed::sm90 {

template <typename Format>
class Consumer {
 public:
  // The address is made opaque, or the compiler would work it out again in every step.
  __device__ __forceinline__ Consumer(const Launch& launch, int warp)
      : launch_(launch),
        warp_(warp),
        base_(uniform(ptx::shared_address(&shared_memory()))),
        stage_(first_stage()) {}

  __device__ __forceinline__ void run() {
    for_each_job(launch_, [&](const Job& job, const Params& params) {
      const Tile tile{uniform(job.tile.group), job.tile.first_row, uniform(job.tile.rows),
                      uniform(job.tile.col)};
      const int steps = uniform(job.steps);
      if (8 * warp_ >= params.half_channels) return pass(steps);
      const LaneLines lines(params, tile, warp_);
      if (tile.rows <= kMinTileRows) {
        multiply<kMinTileRows>(params, tile, steps, lines);
      } else {
        multiply<kMostTileRows>(params, tile, steps, lines);
      }
    });
  }

 private:
  using T = Format::Value;
  using Step = Stage<typename Format::Sizes>;

  // A lane's channel of each half, and where in a stage their first pieces lie.
  struct LaneLines {
    int channel;
    uint32_t codes[2];
    ChannelScales<Format> scales[2];

    // Eight lanes read two lines at once, which the swizzle puts in different banks if they lie four apart.
    __device__ __forceinline__ LaneLines(const Params& params, const Tile& tile, int warp) {
      const bool interleaved = params.lines_per_output == 2;
      const uint32_t g = lane_index() / 4;
      channel = 8 * warp + (interleaved ? g / 4 * 4 + g % 2 * 2 + g / 2 % 2 : g % 2 * 4 + g / 2);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t place = interleaved ? 2 * channel + half : channel + half * kHalfChannels;
        codes[half] = place * kStepBytes + (lane_index() % 4 ^ place % 8) * kPieceBytes;
        scales[half] = scales_of<Format>(params, tile, half, channel, true);
      }
    }
  };

  // One of each line.
  struct Pieces {
    uint4 codes[2];
    StoredScales scales[2];
  };

  template <int kRows>
  __device__ __forceinline__ void multiply(const Params& params, const Tile& tile, int steps,
                                           const LaneLines& lines) {
    float accumulators[kRows / 2] = {};
    Mantissa mantissas[2];
    uint32_t last_empty = 0;  // the barrier of the last step's stage
    ptx::mbarrier_wait(full_barrier(), stages_.phase());
    Pieces first = read<0>(lines, 0);
#pragma unroll 1
    for (int step = 1; step <= steps; ++step) {
      const uint64_t x =
          ptx::matrix_descriptor(stage_ + offsetof(Step, x), 0, sizeof(EightRows<typename Format::Sizes>));
      Pieces second = read<1>(lines, step - 1);
      multiply_pieces<0>(first, x, accumulators, [&] {
        if constexpr (Format::kHasMantissas) {
          float ratios[2];
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            second.scales[half] = first.scales[half];
            ratios[half] = mantissas[half].move_to(first.scales[half].scale);
          }
          cute::warpgroup_wait<0>();
          ptx::pin(accumulators);
          scale_columns(accumulators, ratios[0], ratios[1]);
          ptx::pin(accumulators);
        }
      });
      ptx::mbarrier_arrive_if(last_empty != 0 && lane_index() == 0, last_empty);
      last_empty = empty_barrier();
      advance();
      if (step < steps) {
        ptx::mbarrier_wait(full_barrier(), stages_.phase());
        first = read<0>(lines, step);
      }
      multiply_pieces<1>(second, x, accumulators, [] {});
    }
    cute::warpgroup_wait<0>();
    ptx::pin(accumulators);
    ptx::mbarrier_arrive_if(lane_index() == 0, last_empty);
    // Factors and biases are otherwise left to the epilogue, which has time to wait for them.
    if (params.adapter) {
      finish_columns<Format>(accumulators,
                             {column_of<Format>(params, tile, 0, lines.channel, mantissas[0]),
                              column_of<Format>(params, tile, 1, lines.channel, mantissas[1])},
                             params.adapter, {tile.group, tile.first_row, tile.rows});
    } else if constexpr (Format::kHasMantissas) {
      scale_columns(accumulators, mantissas[0].value(), mantissas[1].value());
    }
    hand_over(accumulators, lines.channel);
  }

  // For a warpgroup whose channels a tile does not use.
  __device__ __forceinline__ void pass(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps, advance()) {
      ptx::mbarrier_wait(full_barrier(), stages_.phase());
      ptx::mbarrier_arrive_if(lane_index() == 0, empty_barrier());
    }
    handed_.wait_for_last_phase(shared_memory().accumulators_empty);
    handed_.arrive(shared_memory().accumulators_full);
    handed_.advance();
  }

  template <int kWhich>
  __device__ __forceinline__ Pieces read(const LaneLines& lines, int step) const {
    Pieces pieces{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      pieces.codes[half] = ptx::ld_shared_v4(stage_ + (lines.codes[half] ^ (kWhich * kQuadBytes)));
      if (kWhich == 0 || !Format::kHasMantissas)
        pieces.scales[half] = lines.scales[half].read(launch_.products[0].halves[0].scales,
                                                      stage_ + offsetof(Step, scales), step, kWhich);
    }
    return pieces;
  }

  // Returns once all earlier wgmmas have retired.
  template <int kWhich, int kCount>
  __device__ __forceinline__ void multiply_pieces(const Pieces& pieces, uint64_t x,
                                                  float (&accumulators)[kCount],
                                                  auto&& once_dequantized) const {
    constexpr int kOctets = Format::kOctets;
    const quant::Format& format = launch_.products[0].format();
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
    once_dequantized();

    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const auto& [low, high] = pairs[i / 2];
      const int pair = i % 2 * 2;
      const int k = 2 * kOctets * kWhich + i;  // in runs of 16. Descriptors count in 16 bytes.
      ptx::wgmma_from_registers<T>(accumulators, {low[pair], high[pair], low[pair + 1], high[pair + 1]},
                                   x + k / 4 * 64 + k % 4 * 2);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
  }

  template <int kCount>
  __device__ __forceinline__ void hand_over(const float (&accumulators)[kCount], int channel) {
    SharedMemory& shared = shared_memory();
    handed_.wait_for_last_phase(shared.accumulators_empty);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      shared.accumulators[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2][channel + i / 2 % 2 * kHalfChannels] =
          accumulators[i];
    handed_.arrive(shared.accumulators_full);
    handed_.advance();
  }

  __device__ __forceinline__ uint32_t first_stage() const { return base_ + sizeof(SharedMemory); }
  __device__ __forceinline__ uint32_t full_barrier() const {
    return base_ + offsetof(SharedMemory, stage_full) + 8 * stages_.index();
  }
  __device__ __forceinline__ uint32_t empty_barrier() const {
    return base_ + offsetof(SharedMemory, stage_empty) + 8 * stages_.index();
  }
  __device__ __forceinline__ void advance() {
    stages_.advance();
    stage_ = stages_.index() == 0 ? first_stage() : stage_ + launch_.stage_bytes;
  }

  const Launch& launch_;
  const int warp_;
  const uint32_t base_;
  uint32_t stage_;
  PipelineState stages_{launch_.stages};
  PipelineState handed_{1};
};

}  // namespace turnout::gemm::packed::sm90
