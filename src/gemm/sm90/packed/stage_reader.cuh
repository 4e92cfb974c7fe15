// How a consumer warp reads the stages. Lane 4g + q has one channel, and pieces q and q + 4 of its lines.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "gemm/sm90/packed/pipeline.cuh"

namespace turnout::gemm::packed::sm90 {

// A lane's part of a quad, in either half.
struct Pieces {
  uint4 codes[2];
  StoredScales scales[2];
};

// A lane's channel in a tile, and where in a stage its first pieces lie.
template <typename Format>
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
      const uint32_t place = interleaved ? 2 * channel + half : channel + half * kChannels;
      codes[half] = place * kStepBytes + (lane_index() % 4 ^ place % 8) * kPieceBytes;
      scales[half] = scales_of<Format>(params, tile, half, channel);
    }
  }
};

template <typename Format>
class StageReader {
 public:
  // The address is made opaque, or the compiler would work it out again in every step.
  __device__ __forceinline__ explicit StageReader(const Launch& launch)
      : launch_(launch), base_(uniform(ptx::shared_address(&shared_memory()))), stage_(first_stage()) {}

  __device__ __forceinline__ const Launch& launch() const { return launch_; }
  __device__ __forceinline__ const quant::Format& format() const { return launch_.products[0].format(); }
  __device__ __forceinline__ uint32_t rows() const { return stage_ + launch_.rows_offset; }
  __device__ __forceinline__ uint32_t empty_barrier() const {
    return base_ + offsetof(SharedMemory, stage_empty) + 8 * stages_.index();
  }

  __device__ __forceinline__ void wait_until_full() const {
    ptx::mbarrier_wait(base_ + offsetof(SharedMemory, stage_full) + 8 * stages_.index(), stages_.phase());
  }
  __device__ __forceinline__ void advance() {
    stages_.advance();
    stage_ = stages_.index() == 0 ? first_stage() : stage_ + launch_.stage_bytes;
  }

  __device__ __forceinline__ Pieces read_first(const LaneLines<Format>& lines, int step) const {
    wait_until_full();
    return read<0>(lines, step, {});
  }
  __device__ __forceinline__ Pieces read_second(const LaneLines<Format>& lines, int step,
                                                const Pieces& first) const {
    return read<1>(lines, step, first);
  }

 private:
  using Step = Stage<typename Format::Sizes>;

  __device__ __forceinline__ uint32_t first_stage() const { return base_ + launch_.first_stage; }

  // A float32 scale holds for a whole step.
  template <int kQuad>
  __device__ __forceinline__ Pieces read(const LaneLines<Format>& lines, int step, Pieces pieces) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      pieces.codes[half] = ptx::ld_shared_v4(stage_ + (lines.codes[half] ^ (kQuad * kQuadBytes)));
      if (kQuad == 0 || !Format::kHasMantissas)
        pieces.scales[half] = lines.scales[half].read(launch_.products[0].halves[0].scales,
                                                      stage_ + offsetof(Step, scales), step, kQuad);
    }
    return pieces;
  }

  const Launch& launch_;
  const uint32_t base_;
  uint32_t stage_;
  PipelineState stages_{launch_.stages};
};

}  // namespace turnout::gemm::packed::sm90
