// Copies a step of a tile's codes, scales and rows of x to shared memory. What lies past the end of the sum
// becomes zero. Rows that the tile lacks reach only accumulators that are never stored.
#pragma once

#include "gemm/device/packed/scales.cuh"

namespace turnout::gemm::packed {

inline constexpr int kThreads = 128;

// The places within a line or row are swizzled against bank conflicts.
template <typename Format, int kRows>
struct StepMemory {
  static constexpr int kChunks = Format::kStepElements / 8;

  uint4 codes[kChannels][kPiecesPerStep];
  StepScales scales;
  uint4 x[kRows][kChunks];

  __device__ __forceinline__ static int place_of_piece(int channel, int piece) {
    return piece ^ (channel % 2 * 4);
  }
  __device__ __forceinline__ static int place_of_chunk(int row, int chunk) {
    return chunk ^ (Format::kBits == 4 ? chunk / 8 % 2 + row % 2 * 2 : row % 2);
  }
};

// Where a tile's operands start.
struct Sources {
  const uint8_t* codes[kChannels];
  const uint8_t* scales[kChannels];
  const BFloat16* x[kMaxTileRows];
};

__device__ __forceinline__ void find_sources(const Params& params, const Tile& tile, Sources& sources) {
  const int half = threadIdx.x / kHalfChannels;
  const int channel = threadIdx.x % kHalfChannels;
  const MatrixStack& codes = params.weight_of(half).row.codes;
  sources.codes[threadIdx.x] =
      codes.first.at<uint8_t>(line_of(params, tile, half, channel).index) + tile.group * codes.stride;
  sources.scales[threadIdx.x] = scales_of(params, tile, half, channel);
  if (const int row = threadIdx.x; row < tile.rows)
    sources.x[row] = params.x.matrix.at<BFloat16>(params.x.source_row(tile.first_row + row));
}

// For any strides and alignment.
template <typename Format, int kRows>
__device__ __noinline__ void load_bytes(const Params& params, int rows, const Sources& sources, int step,
                                        StepMemory<Format, kRows>& to) {
  const Matrix& x = params.x.matrix;
  const int depth = static_cast<int>(x.cols);
  const int code_bytes = ceil_div(depth, 8 / Format::kBits);
#pragma unroll 4
  for (int channel = 0; channel < kChannels; ++channel) {
    const int byte = step * kStepBytes + threadIdx.x;
    reinterpret_cast<uint8_t*>(
        &to.codes[channel][to.place_of_piece(channel, threadIdx.x / kPieceBytes)])[byte % kPieceBytes] =
        byte < code_bytes ? sources.codes[channel][byte] : 0;
  }
  const int channel = threadIdx.x;
  const ScalePlaces& places = params.halves[channel / kHalfChannels].scales;
#pragma unroll 1
  for (int i = 0, byte = step * Format::kScaleBytesPerStep; i < Format::kScaleBytesPerStep; ++i, ++byte) {
    const int64_t offset = byte / 4 * places.next_word + byte % 4 * places.next_scale;
    reinterpret_cast<uint8_t*>(to.scales[channel])[i] =
        byte < scale_bytes<Format>(depth) ? sources.scales[channel][offset] : 0;
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < rows * Format::kStepElements; i += kThreads) {
    const int row = i / Format::kStepElements;
    const int local = i % Format::kStepElements;
    const int element = step * Format::kStepElements + local;
    reinterpret_cast<BFloat16*>(&to.x[row][to.place_of_chunk(row, local / 8)])[local % 8] =
        element < depth ? sources.x[row][element * x.col_stride] : BFloat16{};
  }
}

// Eight threads copy a line's codes. Addresses stay in registers and move on just
// before their use: a read of shared memory would queue behind the copies, which also hold their registers
// long.
template <typename Format, int kRows>
class Loader {
 public:
  using Memory = StepMemory<Format, kRows>;

  __device__ __forceinline__ Loader(const Params& params, const Tile& tile, const Sources& sources)
      : params_(params),
        sources_(sources),
        rows_(tile.rows),
        depth_(static_cast<int>(params.x.matrix.cols)),
        scales_(params, tile) {
#pragma unroll
    for (int i = 0; i < kCodeLines; ++i)
      codes_[i] = sources.codes[code_channel(i)] + piece() * kPieceBytes - kStepBytes;
#pragma unroll
    for (int i = 0; i < kXRows; ++i)
      x_[i] = sources.x[min(x_row(i), rows_ - 1)] + 8 * chunk() - Format::kStepElements;
  }

  // Steps are asked for in order.
  __device__ __forceinline__ void load(int step, Memory& to) {
    if (!params_.aligned) return load_bytes(params_, rows_, sources_, step, to);
    const int left = depth_ - step * Format::kStepElements;
    load_codes(piece() * Format::kPieceElements < left ? kPieceBytes : 0, to);
    scales_.load_next(ptx::shared_address(to.scales));
    load_x(8 * chunk() < left ? 16 : 0, to);
  }

 private:
  static constexpr int kCodeLines = kChannels * kPiecesPerStep / kThreads;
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
      ptx::cp_async_16(target + i * kThreads * 16, x_[i] += Format::kStepElements,
                       x_row(i) < rows_ ? bytes : 0);
  }

  const Params& params_;
  const Sources& sources_;
  const int rows_;
  const int depth_;
  const uint8_t* codes_[kCodeLines];
  const BFloat16* x_[kXRows];
  ScaleLoader<Format, kThreads> scales_;
};

}  // namespace turnout::gemm::packed
