// Copies a tile's scales to shared memory, a step at a time. Those past the end of the sum become zero.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "gemm/device/packed/codec.cuh"
#include "gemm/device/packed/tile.cuh"

namespace turnout::gemm::packed {

inline constexpr int kScaleWords = 4;

using StepScales = uint32_t[kChannels][kScaleWords];  // the aligned words that hold the step's

// How far into its first word a line's first scale lies.
template <typename Format>
__device__ __forceinline__ int scale_skew(const uint8_t* start) {
  return Format::kMayBeSkewed ? reinterpret_cast<uintptr_t>(start) % 4 : 0;
}

template <typename Format>
__device__ __forceinline__ int scale_bytes(int depth) {
  return ceil_div(depth, Format::kBlock) * (Format::kScalesSteps ? 4 : 1);
}

// For a team of kTeam threads, of which kWords copy a line's scales.
template <typename Format, int kTeam, int kWords = kScaleWords>
class ScaleLoader {
 public:
  __device__ __forceinline__ ScaleLoader(const Params& params, const Tile& tile)
      : left_(scale_bytes<Format>(static_cast<int>(params.x.matrix.cols))),
        span_(Format::kScaleBytesPerStep +
              (Format::kMayBeSkewed && (params.halves[0].scales.skewed || params.halves[1].scales.skewed)
                   ? 4
                   : 0)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const ScalePlaces& places = params.halves[half].scales;
      const uint8_t* start = places.of_group(tile.group);
      const int skew = scale_skew<Format>(start);
      words_[half] = start - skew + word() * places.next_word;
      strides_[half] = Format::kScaleBytesPerStep / 4 * places.next_word;
#pragma unroll
      for (int i = 0; i < kLines; ++i)
        offsets_[half][i] = skew + places.of_line<int32_t>(line_of(params, tile, half, channel(i)).index);
    }
  }

  __device__ __forceinline__ void load_next(uint32_t step_scales) {
    if (4 * word() < span_) {
      if (span_ <= left_) {
        copy(step_scales, [](int /*skew*/) { return 4; });
      } else {
        copy(step_scales, [&](int skew) { return clamp(skew + left_ - 4 * word(), 0, 4); });
      }
    }
    left_ -= Format::kScaleBytesPerStep;
#pragma unroll
    for (int half = 0; half < 2; ++half) words_[half] += strides_[half];
  }

 private:
  static constexpr int kLines = kHalfChannels * kWords / kTeam;  // of each half
  static constexpr int kSkewBits = Format::kMayBeSkewed ? 3 : 0;

  __device__ __forceinline__ static int channel(int i) {
    return i * (kTeam / kWords) + threadIdx.x % kTeam / kWords;
  }
  __device__ __forceinline__ static int word() { return threadIdx.x % kWords; }

  __device__ __forceinline__ void copy(uint32_t step_scales, auto bytes_at_skew) const {
#pragma unroll
    for (int i = 0; i < 2 * kLines; ++i) {
      const int offset = offsets_[i / kLines][i % kLines];
      ptx::cp_async_streaming<4>(step_scales + 4 * (channel(i) * kScaleWords + word()),
                                 words_[i / kLines] + (offset & ~kSkewBits),
                                 bytes_at_skew(offset & kSkewBits));
    }
  }

  int left_;                 // bytes of a line
  const int span_;           // the bytes of the words that hold a step's
  const uint8_t* words_[2];  // this thread's, of a line at offset 0
  int64_t strides_[2];
  int32_t offsets_[2][kLines];
};

}  // namespace turnout::gemm::packed
