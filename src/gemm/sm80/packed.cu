// out[r] = epilogue(x[r] w[g]) with packed weights, computed transposed: the weights are the tensor cores' A
// operand, which comes from registers, and the rows of x are the B operand, eight at a time.
//
// A block takes one tile (tile.cuh) over the whole sum, through a pipeline of steps in shared memory
// (packed_loader.cuh). Each of its four warps dequantizes 32 lines (codec.cuh): lane 4g + q has lines g and g
// + 8 of two fragments, and pieces q and q + 4 of them.
#include <utility>

#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "gemm/device/packed/epilogue.cuh"
#include "gemm/sm80/backend.h"
#include "gemm/sm80/packed_loader.cuh"

namespace turnout::gemm::packed {
namespace {

constexpr int kLinesPerLane = 4;

// Dequantizing costs as much as multiplying by about 48 rows, so larger groups take tall tiles. Those need
// the registers and shared memory of half an SM rather than a third. A row gets the same bits in either.
template <bool kTall>
struct Block {
  static constexpr int kPerSm = kTall ? 2 : 3;
  static constexpr int kPipelineBytes = (kTall ? 108 : 72) * 1024;
  // A tile is multiplied at the first height that holds its rows.
  static constexpr int kLowRows = kTall ? 16 : 8;
  static constexpr int kMiddleRows = kTall ? 40 : 16;
  static constexpr int kTileRows = kTall ? kMaxTileRows : 32;

  // Shared memory.
  Sources sources;
  union {
    alignas(128) char stages[kPipelineBytes];
    RowAccumulators accumulators[kMaxTileRows];
  };
};

// [fragment of lines][eight rows][as mma_m16n8k16 has them]
template <int kRows>
struct Accumulators {
  static constexpr int kCount = kRows;

  float values[2][kRows / 8][4] = {};

  __device__ __forceinline__ float& operator[](int i) { return values[i / 4 % 2][i / 8][i % 4]; }
  __device__ __forceinline__ static int line_of(int i) { return i / 2 % kLinesPerLane; }
  __device__ __forceinline__ static int row_of(int i) { return i / 8 * 8 + threadIdx.x % 4 * 2 + i % 2; }
};

// The channel of a lane's line i.
__device__ __forceinline__ int channel_of(int i) {
  return threadIdx.x / 32 * 32 + threadIdx.x % 32 / 4 + 8 * i;
}

template <typename Format, int kRows>
__device__ __forceinline__ void multiply_piece(const StepMemory<Format, kRows>& step, int piece,
                                               const int (&skews)[kLinesPerLane],
                                               Accumulators<kRows>& accumulators) {
  const int g = threadIdx.x % 32 / 4;
  uint4 codes[kLinesPerLane];
  typename Format::PieceScales piece_scales[kLinesPerLane];
#pragma unroll
  for (int i = 0; i < kLinesPerLane; ++i) {
    codes[i] = step.codes[channel_of(i)][step.place_of_piece(g, piece)];
    const uint8_t* scales = reinterpret_cast<const uint8_t*>(step.scales[channel_of(i)]) + skews[i];
    piece_scales[i] = Format::decode_scales(
        *reinterpret_cast<const Format::StoredScales*>(scales + Format::scales_offset(piece)));
  }
#pragma unroll
  for (int octet = 0; octet < Format::kOctets; ++octet) {
    uint32_t pairs[kLinesPerLane][4];
#pragma unroll
    for (int i = 0; i < kLinesPerLane; ++i) {
      Format::dequantize(codes[i], octet, piece_scales[i], pairs[i]);
      Format::finish_large(piece_scales[i], pairs[i]);
    }
#pragma unroll
    for (int eight = 0; eight < kRows / 8; ++eight) {
      const uint4 x =
          Format::pair_up(step.x[8 * eight + g][step.place_of_chunk(g, piece * Format::kOctets + octet)]);
#pragma unroll
      for (int fragment = 0; fragment < 2; ++fragment) {
        const auto& low = pairs[2 * fragment];
        const auto& high = pairs[2 * fragment + 1];
        ptx::mma_m16n8k16<BFloat16>(accumulators.values[fragment][eight], {low[0], high[0], low[1], high[1]},
                                    x.x, x.y);
        ptx::mma_m16n8k16<BFloat16>(accumulators.values[fragment][eight], {low[2], high[2], low[3], high[3]},
                                    x.z, x.w);
      }
    }
  }
}

template <typename Format, int kRows>
__device__ __forceinline__ void multiply_step(const StepMemory<Format, kRows>& step,
                                              const int (&skews)[kLinesPerLane],
                                              Accumulators<kRows>& accumulators) {
  Accumulators<kRows> partial;
#pragma unroll
  for (int first = 0; first < kPiecesPerStep; first += 4)
    multiply_piece(step, first + threadIdx.x % 4, skews, Format::kScalesSteps ? partial : accumulators);
#pragma unroll
  for (int i = 0; i < accumulators.kCount && Format::kScalesSteps; ++i)
    accumulators[i] = fmaf(partial[i], __uint_as_float(step.scales[channel_of(accumulators.line_of(i))][0]),
                           accumulators[i]);
}

// Leaves the tile's accumulators in shared memory. Fewer rows leave room for more steps.
template <typename Format, int kRows, typename Shape>
__device__ __forceinline__ void multiply(const Params& params, const Tile& tile, Shape& shared) {
  using Step = StepMemory<Format, kRows>;
  constexpr int kStages = Shape::kPipelineBytes / sizeof(Step);
  static_assert(kStages >= 2);
  Step* const stages = reinterpret_cast<Step*>(shared.stages);
  Loader<Format, kRows> loader(params, tile, shared.sources);
  int skews[kLinesPerLane];
#pragma unroll
  for (int i = 0; i < kLinesPerLane; ++i)
    skews[i] = params.aligned ? scale_skew<Format>(shared.sources.scales[channel_of(i)]) : 0;

  Accumulators<kRows> accumulators;
  const int steps = ceil_div(static_cast<int>(params.x.matrix.cols), Format::kStepElements);
#pragma unroll 1
  for (int step = 1 - kStages, free = 0; step < steps; ++step) {
    if (step >= 0) {
      ptx::cp_async_wait_group<kStages - 2>();
      __syncthreads();  // this step has arrived, and the last one has been read
    }
    if (step + kStages - 1 < steps) loader.load(step + kStages - 1, stages[free]);
    ptx::cp_async_commit_group();
    free = free + 1 == kStages ? 0 : free + 1;
    if (step >= 0) multiply_step(stages[free], skews, accumulators);
  }

  __syncthreads();
#pragma unroll
  for (int i = 0; i < accumulators.kCount; ++i)
    shared.accumulators[accumulators.row_of(i)][channel_of(accumulators.line_of(i))] = accumulators[i];
  __syncthreads();
}

// A thread takes a channel of each half, in every other row.
template <typename Format>
__device__ __forceinline__ void run_epilogue(const Params& params, const Tile& tile,
                                             const RowAccumulators* accumulators) {
  const int channel = threadIdx.x % kHalfChannels;
  finish_channels<Format>(params, tile, channel, [&](auto&& finish_row) {
#pragma unroll 1
    for (int row = threadIdx.x / kHalfChannels; row < tile.rows; row += kThreads / kHalfChannels)
      finish_row(row, {accumulators[row][channel], accumulators[row][channel + kHalfChannels]});
  });
}

template <typename Format, typename Shape>
__global__ void __launch_bounds__(kThreads, Shape::kPerSm)
    multiply_packed(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char dynamic_shared[];
  Shape& shared = *reinterpret_cast<Shape*>(dynamic_shared);
  ptx::await_previous_kernel();
  const GroupTable& groups = params.groups;
  zero_other_rows(params, kThreads);
  GroupWalk walk(TileGrid{groups, Shape::kTileRows, params.tile_cols});
  if (!walk.reach(blockIdx.x)) return;
  const Tile tile = walk.work().tile_of(walk.locate(blockIdx.x));
  find_sources(params, tile, shared.sources);
  __syncthreads();
  if (tile.rows <= Shape::kLowRows) {
    multiply<Format, Shape::kLowRows>(params, tile, shared);
  } else if (tile.rows <= Shape::kMiddleRows) {
    multiply<Format, Shape::kMiddleRows>(params, tile, shared);
  } else {
    multiply<Format, Shape::kTileRows>(params, tile, shared);
  }
  run_epilogue<Format>(params, tile, shared.accumulators);
}

template <typename Format, typename Shape>
void launch_blocks(void* stream, const Params& params) {
  cuda::launch(multiply_packed<Format, Shape>,
               {most_tiles(params, Shape::kTileRows), kThreads, sizeof(Shape)}, stream, params);
}

bool takes_tall_tiles(const GroupTable& groups) {
  constexpr int64_t kMostMeanRows = 24;
  return groups.likely_rows() > kMostMeanRows * groups.count &&
         std::cmp_greater_equal(cuda::current_device().max_shared_bytes, sizeof(Block<true>));
}

}  // namespace
}  // namespace turnout::gemm::packed

void turnout::gemm::sm80::run_packed(void* stream, const Problem& product) {
  using namespace packed;
  const Params params = describe(product);
  dispatch_codec(params.weights[0].format, [&]<typename Format>() {
    if (takes_tall_tiles(product.groups)) return launch_blocks<Format, Block<true>>(stream, params);
    launch_blocks<Format, Block<false>>(stream, params);
  });
}
