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
    for_each_job(launch_, [&](const Job& job, const Params& /*params*/) {
      const int rows = uniform(job.tile.rows);
      const int steps = uniform(job.steps);
      const LaneLines lines(job, warp_);
      if (rows <= kMinTileRows) {
        multiply<kMinTileRows>(steps, lines);
      } else if (rows <= 2 * kMinTileRows) {
        multiply<2 * kMinTileRows>(steps, lines);
      } else {
        multiply<kMaxTileRows>(steps, lines);
      }
    });
  }

 private:
  // Where in a stage a lane's first pieces and their scales lie.
  struct LaneLines {
    int channel;
    uint32_t codes[2];
    uint32_t scales[2];

    // Eight lanes read two lines at once, which the swizzle puts in different banks if they lie four apart.
    __device__ __forceinline__ LaneLines(const Job& job, int warp) {
      const bool interleaved = job.lines_per_output == 2;
      const uint32_t g = lane_index() / 4;
      const uint32_t piece = lane_index() % 4;
      channel = 8 * warp + (interleaved ? g / 4 * 4 + g % 2 * 2 + g / 2 % 2 : g % 2 * 4 + g / 2);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t own = channel + half * kHalfChannels;
        const uint32_t place = interleaved ? 2 * channel + half : own;
        const uint32_t skew =
            Format::kMayBeSkewed ? (job.first_skew[half] + channel * job.skew_step[half]) & 3 : 0;
        codes[half] = place * kStepBytes + (piece ^ (place % 8)) * kPieceBytes;
        scales[half] =
            offsetof(Stage<Format>, scales) + 4 * kScaleWords * own + skew + Format::scales_offset(piece);
      }
    }
  };

  // One of each line.
  struct Pieces {
    uint4 codes[2];
    uint32_t scales[2];
  };

  // Value 4j + 2h + i of the accumulators is of half h, and row 8j + 2q + i.
  template <int kRows>
  __device__ __forceinline__ void multiply(int steps, const LaneLines& lines) {
    float accumulators[kRows / 2] = {};
    float totals[kRows / 2] = {};  // if each step's accumulators have a scale
    uint32_t step_scales[2] = {};
    const auto add_scaled_step = [&] {
      cute::warpgroup_wait<0>();
      ptx::pin(accumulators);
#pragma unroll
      for (int i = 0; i < kRows / 2 && Format::kScalesSteps; ++i)
        totals[i] = fmaf(accumulators[i], __uint_as_float(step_scales[i / 2 % 2]), totals[i]);
    };
    uint32_t last_empty = 0;  // the barrier of the last step's stage
    ptx::mbarrier_wait(full_barrier(), stages_.phase());
    Pieces first = read<0>(lines);
#pragma unroll 1
    for (; steps > 0; --steps) {
      const uint64_t x =
          ptx::matrix_descriptor(stage_ + offsetof(Stage<Format>, x), 0, sizeof(EightRows<Format>));
      const Pieces second = read<1>(lines);
      multiply_pieces<0>(first, x, accumulators, [&] {
        if constexpr (Format::kScalesSteps) {
          add_scaled_step();
          step_scales[0] = first.scales[0];
          step_scales[1] = first.scales[1];
        }
      });
      ptx::mbarrier_arrive_if(last_empty != 0 && lane_index() == 0, last_empty);
      last_empty = empty_barrier();
      advance();
      if (steps > 1) {
        ptx::mbarrier_wait(full_barrier(), stages_.phase());
        first = read<0>(lines);
      }
      multiply_pieces<1>(second, x, accumulators, [] {});
    }
    add_scaled_step();
    ptx::mbarrier_arrive_if(lane_index() == 0, last_empty);
    hand_over(Format::kScalesSteps ? totals : accumulators, lines.channel);
  }

  template <int kWhich>
  __device__ __forceinline__ Pieces read(const LaneLines& lines) const {
    Pieces pieces{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      pieces.codes[half] = ptx::ld_shared_v4(stage_ + (lines.codes[half] ^ (4 * kWhich * kPieceBytes)));
      if (kWhich == 0 || !Format::kScalesSteps)
        pieces.scales[half] = ptx::ld_shared<typename Format::StoredScales>(
            stage_ + lines.scales[half] + Format::scales_offset(4 * kWhich));
    }
    return pieces;
  }

  // Returns once all earlier wgmmas have retired. The most accumulators leave registers for only half a piece
  // at a time.
  template <int kWhich, int kCount>
  __device__ __forceinline__ static void multiply_pieces(const Pieces& pieces, uint64_t x,
                                                         float (&accumulators)[kCount],
                                                         auto&& once_dequantized) {
    constexpr int kOctets = kCount == kMaxTileRows / 2 ? 2 : Format::kOctets;
    const typename Format::PieceScales scales[2] = {Format::decode_scales(pieces.scales[0]),
                                                    Format::decode_scales(pieces.scales[1])};
    const bool large = Format::kFamily == Family::kMxFp4 &&
                       __any_sync(kAllLanes, scales[0].are_large() || scales[1].are_large());
#pragma unroll
    for (int first = 0; first < Format::kOctets; first += kOctets) {
      uint32_t pairs[kOctets][2][4];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i)
        Format::dequantize(pieces.codes[i % 2], first + i / 2, scales[i % 2], pairs[i / 2][i % 2]);
      if (large) {
#pragma unroll
        for (int i = 0; i < 2 * kOctets; ++i) Format::finish_large(scales[i % 2], pairs[i / 2][i % 2]);
      }
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) ptx::pin(pairs[i / 2][i % 2]);
      if (first == 0) once_dequantized();

      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        const auto& [low, high] = pairs[i / 2];
        const int pair = i % 2 * 2;
        const int k =
            2 * (Format::kOctets * kWhich + first) + i;  // in runs of 16. Descriptors count in 16 bytes.
        ptx::wgmma_from_registers(accumulators, {low[pair], high[pair], low[pair + 1], high[pair + 1]},
                                  x + k / 4 * 64 + k % 4 * 2, !Format::kScalesSteps || k > 0);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
    }
  }

  template <int kCount>
  __device__ __forceinline__ void hand_over(const float (&accumulators)[kCount], int channel) {
    constexpr int kAtOnce = min_of(kCount, kHandedRows / 2);
    SharedMemory& shared = shared_memory();
#pragma unroll
    for (int first = 0; first < kCount; first += kAtOnce, handed_.advance()) {
      handed_.wait_for_last_phase(shared.accumulators_empty);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        shared.accumulators[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2][channel + i / 2 % 2 * kHalfChannels] =
            accumulators[first + i];
      handed_.arrive(shared.accumulators_full);
    }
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
