// out[r] = epilogue(x[r] w[g]) with packed weights, computed transposed: the weights are the tensor cores' A
// operand, which comes from registers, and the rows of x are the B operand, eight at a time.
//
// A block takes one tile (tile.cuh) over the whole sum, through a ring of steps in shared memory
// (loader.cuh). Each of its four warps widens 32 lines (codec.cuh): lane 4g + q has lines g and g + 8 of two
// fragments, and pieces q and q + 4 of them.
#include <utility>

#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "gemm/packed/epilogue.cuh"
#include "gemm/packed/hopper/backend.cuh"
#include "gemm/packed/loader.cuh"

namespace turnout::gemm::packed {
namespace {

constexpr int kLinesPerLane = 4;

// Widening costs as much as multiplying by about 48 rows, so larger groups take tall tiles. Those need the
// registers and shared memory of half an SM rather than a third. A row gets the same bits in either.
template <bool kTall>
struct Block {
  static constexpr int kPerSm = kTall ? 2 : 3;
  static constexpr int kRingBytes = (kTall ? 108 : 72) * 1024;
  // A tile is multiplied at the first height that holds its rows.
  static constexpr int kLowRows = kTall ? 16 : 8;
  static constexpr int kMiddleRows = kTall ? 40 : 16;
  static constexpr int kTileRows = kTall ? kMaxTileRows : 32;

  // Shared memory.
  Sources sources;
  union {
    alignas(128) char ring[kRingBytes];
    RowSums sums[kMaxTileRows];
  };
};

// [fragment of lines][eight rows][as mma_m16n8k16 has them]
template <int kRows>
struct Sums {
  static constexpr int kCount = kRows;

  float values[2][kRows / 8][4] = {};

  __device__ __forceinline__ float& operator[](int i) { return values[i / 4 % 2][i / 8][i % 4]; }
  __device__ __forceinline__ static int line_of(int i) { return i / 2 % kLinesPerLane; }
  __device__ __forceinline__ static int row_of(int i) { return i / 8 * 8 + threadIdx.x % 4 * 2 + i % 2; }
};

// The slot of a lane's line i.
__device__ __forceinline__ int slot_of(int i) { return threadIdx.x / 32 * 32 + threadIdx.x % 32 / 4 + 8 * i; }

template <typename Format, int kRows>
__device__ __forceinline__ void multiply_piece(const StepMemory<Format, kRows>& step, int piece,
                                               const int (&skews)[kLinesPerLane], Sums<kRows>& sums) {
  const int g = threadIdx.x % 32 / 4;
  uint4 codes[kLinesPerLane];
  typename Format::PieceScales piece_scales[kLinesPerLane];
#pragma unroll
  for (int i = 0; i < kLinesPerLane; ++i) {
    codes[i] = step.codes[slot_of(i)][step.place_of_piece(g, piece)];
    const uint8_t* scales = reinterpret_cast<const uint8_t*>(step.scales[slot_of(i)]) + skews[i];
    piece_scales[i] = Format::decode_scales(
        *reinterpret_cast<const Format::StoredScales*>(scales + Format::scales_offset(piece)));
  }
#pragma unroll
  for (int octet = 0; octet < Format::kOctets; ++octet) {
    uint32_t pairs[kLinesPerLane][4];
#pragma unroll
    for (int i = 0; i < kLinesPerLane; ++i) {
      Format::widen(codes[i], octet, piece_scales[i], pairs[i]);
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
        ptx::mma_m16n8k16<BFloat16>(sums.values[fragment][eight], {low[0], high[0], low[1], high[1]}, x.x,
                                    x.y);
        ptx::mma_m16n8k16<BFloat16>(sums.values[fragment][eight], {low[2], high[2], low[3], high[3]}, x.z,
                                    x.w);
      }
    }
  }
}

template <typename Format, int kRows>
__device__ __forceinline__ void multiply_step(const StepMemory<Format, kRows>& step,
                                              const int (&skews)[kLinesPerLane], Sums<kRows>& sums) {
  Sums<kRows> partial;
#pragma unroll
  for (int first = 0; first < kPiecesPerStep; first += 4)
    multiply_piece(step, first + threadIdx.x % 4, skews, Format::kScalesSums ? partial : sums);
#pragma unroll
  for (int i = 0; i < sums.kCount && Format::kScalesSums; ++i)
    sums[i] = fmaf(partial[i], __uint_as_float(step.scales[slot_of(sums.line_of(i))][0]), sums[i]);
}

// Leaves the tile's sums in shared memory. Fewer rows leave room for more steps.
template <typename Format, int kRows, typename Shape>
__device__ __forceinline__ void multiply(const Params& params, const Tile& tile, Shape& shared) {
  using Step = StepMemory<Format, kRows>;
  constexpr int kStages = Shape::kRingBytes / sizeof(Step);
  static_assert(kStages >= 2);
  Step* const ring = reinterpret_cast<Step*>(shared.ring);
  Loader<Format, kRows> loader(params, tile, shared.sources);
  int skews[kLinesPerLane];
#pragma unroll
  for (int i = 0; i < kLinesPerLane; ++i)
    skews[i] = params.aligned ? scale_skew<Format>(shared.sources.scales[slot_of(i)]) : 0;

  Sums<kRows> sums;
  const int steps = ceil_div(static_cast<int>(params.product.x.cols), Format::kStepElements);
#pragma unroll 1
  for (int step = 1 - kStages, free = 0; step < steps; ++step) {
    if (step >= 0) {
      ptx::cp_async_wait_group<kStages - 2>();
      __syncthreads();  // this step has arrived, and the last one has been read
    }
    if (step + kStages - 1 < steps) loader.load(step + kStages - 1, ring[free]);
    ptx::cp_async_commit_group();
    free = free + 1 == kStages ? 0 : free + 1;
    if (step >= 0) multiply_step(ring[free], skews, sums);
  }

  __syncthreads();
#pragma unroll
  for (int i = 0; i < sums.kCount; ++i) shared.sums[sums.row_of(i)][slot_of(sums.line_of(i))] = sums[i];
  __syncthreads();
}

// A thread takes a slot of each half, in every other row.
template <typename Format>
__device__ __forceinline__ void run_epilogue(const Params& params, const Tile& tile, const RowSums* sums) {
  const int slot = threadIdx.x % kHalfSlots;
  finish_slots<Format>(params, tile, slot, [&](auto&& finish_row) {
#pragma unroll 1
    for (int row = threadIdx.x / kHalfSlots; row < tile.rows; row += kThreads / kHalfSlots)
      finish_row(row, {sums[row][slot], sums[row][slot + kHalfSlots]});
  });
}

template <typename Format, typename Shape>
__global__ void __launch_bounds__(kThreads, Shape::kPerSm)
    multiply_packed(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char dynamic_shared[];
  Shape& shared = *reinterpret_cast<Shape*>(dynamic_shared);
  ptx::await_previous_kernel();
  const GroupTable& groups = params.product.groups;
  zero_other_rows(params.product, kThreads);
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
  run_epilogue<Format>(params, tile, shared.sums);
}

template <typename Format, typename Shape>
void launch_blocks(void* stream, const Params& params) {
  cuda::launch(multiply_packed<Format, Shape>,
               {most_tiles(params, Shape::kTileRows), kThreads, sizeof(Shape)}, stream, params);
}

bool takes_tall_tiles(const GroupTable& groups) {
  constexpr int64_t kMostMeanRows = 24;
  return groups.rows > kMostMeanRows * groups.count &&
         std::cmp_greater_equal(cuda::current_device().max_shared_bytes, sizeof(Block<true>));
}

void run(void* stream, const Params& params) {
  if (cuda::use_hopper() && hopper::supports(params)) return hopper::run(stream, params);
  dispatch_codec(params.weights.first.format, [&]<typename Format>() {
    if (takes_tall_tiles(params.product.groups)) return launch_blocks<Format, Block<true>>(stream, params);
    launch_blocks<Format, Block<false>>(stream, params);
  });
}

}  // namespace

void run(void* stream, const RowProduct& product, const Weights& weights) {
  run(stream, describe(product, weights));
}

void run(void* stream, const RowProductChain& chain, const Weights& first_weights,
         const Weights& second_weights) {
  const Params first = describe(chain.first, first_weights);
  const Params second = describe(chain.second, second_weights);
  if (cuda::use_hopper() && hopper::supports(first, second)) return hopper::run(stream, first, second);
  run(stream, first);
  run(stream, second);
}

}  // namespace turnout::gemm::packed
