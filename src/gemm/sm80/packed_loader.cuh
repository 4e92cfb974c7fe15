// Copies a step of a tile's codes, scales and rows of x to shared memory. What lies past the end of the sum
// becomes zero. Rows that the tile lacks reach only accumulators that are never stored.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "gemm/device/packed/tile.cuh"

namespace turnout::gemm::packed {

inline constexpr int kThreads = 128;
inline constexpr int kMaxTileRows = 64;

// The places within a line or row are swizzled against bank conflicts.
template <int kBits, int kRows>
struct StepMemory {
  static constexpr int kElements = 8 * kStepBytes / kBits;
  static constexpr int kChunks = kElements / 8;

  uint4 codes[kLines][kPiecesPerStep];
  uint8_t scales[kBits == 4 ? 2 : 1][StepScales<kBits>::kBytes];  // and zero points
  uint4 x[kRows][kChunks];

  __device__ __forceinline__ static int place_of_piece(int channel, int piece) {
    return piece ^ (channel % 2 * 4);
  }
  __device__ __forceinline__ static int place_of_chunk(int row, int chunk) {
    return chunk ^ (kBits == 4 ? chunk / 8 % 2 + row % 2 * 2 : row % 2);
  }
};

// Where a tile's operands start.
struct Sources {
  const uint8_t* codes[kLines];
  const uint16_t* x[kMaxTileRows];
};

__device__ __forceinline__ void find_sources(const Params& params, const Tile& tile, Sources& sources) {
  const int half = threadIdx.x / kChannels;
  const int channel = threadIdx.x % kChannels;
  const Half& own = params.halves[half];
  sources.codes[threadIdx.x] =
      own.codes + tile.group * own.group_bytes + line_of(params, tile, half, channel).index * own.line_bytes;
  if (const int row = threadIdx.x; row < tile.rows)
    sources.x[row] = params.x.matrix.at<uint16_t>(params.x.source_row(tile.first_row + row));
}

// Eight threads copy a line's codes. Addresses stay in registers and move on just
// before their use: a read of shared memory would queue behind the copies, which also hold their registers
// long.
template <int kBits, int kRows>
class Loader {
 public:
  using Memory = StepMemory<kBits, kRows>;

  __device__ __forceinline__ Loader(const Params& params, const Tile& tile, const Sources& sources)
      : params_(params), tile_(tile), rows_(tile.rows), depth_(static_cast<int>(params.x.matrix.cols)) {
    const int half = threadIdx.x / kChannels;
    scales_.aim(0, params.halves[half].scales, tile.group,
                line_of(params, tile, half, threadIdx.x % kChannels).index);
#pragma unroll
    for (int i = 0; i < kCodeLines; ++i)
      codes_[i] = sources.codes[code_channel(i)] + piece() * kPieceBytes - kStepBytes;
#pragma unroll
    for (int i = 0; i < kXRows; ++i)
      x_[i] = sources.x[min(x_row(i), rows_ - 1)] + 8 * chunk() - Memory::kElements;
  }

  // Steps are asked for in order.
  __device__ __forceinline__ void load(int step, Memory& to) {
    const int left = depth_ - step * Memory::kElements;
    load_codes(piece() * Memory::kElements / kPiecesPerStep < left ? kPieceBytes : 0, to);
    const WeightScales& weight = params_.halves[uniform(threadIdx.x / kChannels)].scales;
    scales_.copy(weight, weight, tile_.group, step, Memory::kElements,
                 ptx::shared_address(to.scales) + warp_index() * kWarpSize * StepScales<kBits>::kLineBytes);
    load_x(8 * chunk() < left ? 16 : 0, to);
  }

 private:
  static constexpr int kCodeLines = kLines * kPiecesPerStep / kThreads;
  static constexpr int kXRows = kRows * Memory::kChunks / kThreads;

  __device__ __forceinline__ static int code_channel(int i) {
    return (i * kThreads + threadIdx.x) / kPiecesPerStep;
  }
  __device__ __forceinline__ static int piece() { return threadIdx.x % kPiecesPerStep; }
  __device__ __forceinline__ static int x_row(int i) {
    return (i * kThreads + threadIdx.x) / Memory::kChunks;
  }
  __device__ __forceinline__ static int chunk() { return threadIdx.x % Memory::kChunks; }

  __device__ __forceinline__ void load_codes(int bytes, Memory& to) {
    const uint32_t target =
        ptx::shared_address(&to.codes[code_channel(0)][to.place_of_piece(code_channel(0), piece())]);
#pragma unroll
    for (int i = 0; i < kCodeLines; ++i)
      ptx::cp_async_streaming<kPieceBytes>(target + i * kThreads * kPieceBytes, codes_[i] += kStepBytes,
                                           bytes);
  }

  __device__ __forceinline__ void load_x(int bytes, Memory& to) {
    const uint32_t target = ptx::shared_address(&to.x[x_row(0)][to.place_of_chunk(x_row(0), chunk())]);
#pragma unroll
    for (int i = 0; i < kXRows; ++i)
      ptx::cp_async_16(target + i * kThreads * 16, x_[i] += Memory::kElements, x_row(i) < rows_ ? bytes : 0);
  }

  const Params& params_;
  const Tile& tile_;
  const int rows_;
  const int depth_;
  const uint8_t* codes_[kCodeLines];
  const uint16_t* x_[kXRows];
  ScaleCopier<StepScales<kBits>, 1> scales_;
};

}  // namespace turnout::gemm::packed
