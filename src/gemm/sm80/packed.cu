// out[r] = epilogue(x[r] w[g]) with packed weights in aligned pieces and bfloat16 rows, computed transposed:
// the weights are the tensor cores' A operand, which comes from registers, and the rows of x are the B
// operand, eight at a time.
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

// The channel of a lane's line i.
__device__ __forceinline__ int channel_of(int i) {
  return threadIdx.x / 32 * 32 + threadIdx.x % 32 / 4 + 8 * i;
}

// The accumulators of two fragments of lines, each laid out as columns.cuh says.
template <typename Format, int kRows>
__device__ __forceinline__ void multiply_quad(const StepMemory<Format::kBits, kRows>& step, int quad,
                                              const StoredScales (&scales)[kLinesPerLane],
                                              const quant::Format& format,
                                              float (&accumulators)[2][kRows / 2]) {
  const int g = threadIdx.x % 32 / 4;
  const int piece = 4 * quad + threadIdx.x % 4;
  uint4 codes[kLinesPerLane];
#pragma unroll
  for (int i = 0; i < kLinesPerLane; ++i) codes[i] = step.codes[channel_of(i)][step.place_of_piece(g, piece)];
  bool unusual = false;
#pragma unroll
  for (int i = 0; i < kLinesPerLane; ++i) unusual |= Format::is_unusual(scales[i], format);
  unusual = Format::kMayBeUnusual && __any_sync(kAllLanes, unusual);
#pragma unroll
  for (int octet = 0; octet < Format::kOctets; ++octet) {
    uint32_t pairs[kLinesPerLane][4];
#pragma unroll
    for (int i = 0; i < kLinesPerLane; ++i) Format::dequantize(codes[i], octet, scales[i], format, pairs[i]);
    if (unusual) {
#pragma unroll
      for (int i = 0; i < kLinesPerLane; ++i) Format::mend(codes[i], octet, scales[i], format, pairs[i]);
    }
#pragma unroll
    for (int eight = 0; eight < kRows / 8; ++eight) {
      const uint4 x = pair_up<Format::kBits>(
          step.x[8 * eight + g][step.place_of_chunk(g, piece * Format::kOctets + octet)]);
#pragma unroll
      for (int fragment = 0; fragment < 2; ++fragment) {
        using T = Format::Value;
        const auto& low = pairs[2 * fragment];
        const auto& high = pairs[2 * fragment + 1];
        multiply_eight<T>(accumulators[fragment], eight, {low[0], high[0], low[1], high[1]}, {x.x, x.y});
        multiply_eight<T>(accumulators[fragment], eight, {low[2], high[2], low[3], high[3]}, {x.z, x.w});
      }
    }
  }
}

// Leaves the tile of p in shared memory. Fewer rows leave room for more steps.
template <typename Format, int kRows, typename Shape>
__device__ __forceinline__ void multiply(const Params& params, const Tile& tile, Shape& shared) {
  using Step = StepMemory<Format::kBits, kRows>;
  constexpr int kStages = Shape::kPipelineBytes / sizeof(Step);
  static_assert(kStages >= 2);
  Step* const stages = reinterpret_cast<Step*>(shared.stages);
  Loader<Format::kBits, kRows> loader(params, tile, shared.sources);
  const int half = uniform(threadIdx.x / kChannels);
  ChannelScales<Format> channels[kLinesPerLane];
  Mantissa mantissas[kLinesPerLane];
#pragma unroll
  for (int i = 0; i < kLinesPerLane; ++i)
    channels[i] = scales_of<Format>(params, tile, half, channel_of(i) % kChannels);

  float accumulators[2][kRows / 2] = {};
  const int steps = ceil_div(params.depth(), Format::kStepElements);
#pragma unroll 1
  for (int step = 1 - kStages, free = 0; step < steps; ++step) {
    if (step >= 0) {
      ptx::cp_async_wait_group<kStages - 2>();
      __syncthreads();  // this step has arrived, and the last one has been read
    }
    if (step + kStages - 1 < steps) loader.load(step + kStages - 1, stages[free]);
    ptx::cp_async_commit_group();
    free = free + 1 == kStages ? 0 : free + 1;
    if (step < 0) continue;
#pragma unroll
    for (int quad = 0; quad < 2; ++quad) {
      StoredScales scales[kLinesPerLane];
#pragma unroll
      for (int i = 0; i < kLinesPerLane; ++i)
        scales[i] =
            channels[i].read(params.halves[0].scales, ptx::shared_address(stages[free].scales), step, quad);
#pragma unroll
      for (int i = 0; i < kLinesPerLane && Format::kHasMantissas && quad == 0; i += 2)
        scale_columns(accumulators[i / 2], mantissas[i].move_to(scales[i].scale),
                      mantissas[i + 1].move_to(scales[i + 1].scale));
      multiply_quad<Format, kRows>(stages[free], quad, scales, params.format(), accumulators);
    }
  }

  __syncthreads();
  const auto column = [&](int i) {
    return column_of<Format>(params, tile, half, channel_of(i) % kChannels, mantissas[i]);
  };
#pragma unroll
  for (int line = 0; line < kLinesPerLane; line += 2) {
    auto& p = accumulators[line / 2];
    finish_columns<Format>(p, {column(line), column(line + 1)}, params.adapter,
                           {tile.group, tile.first_row, tile.rows});
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      shared.accumulators[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2][channel_of(line + i / 2 % 2)] = p[i];
  }
  __syncthreads();
}

// A thread takes a channel of each half, in every other row.
template <typename T>
__device__ __noinline__ void run_epilogue(const Params& params, const Tile tile, const RowAccumulators* p) {
  const int channel = threadIdx.x % kChannels;
  finish_channels<T>(params, tile, channel, [&](auto&& finish_row) {
#pragma unroll 1
    for (int row = threadIdx.x / kChannels; row < tile.rows; row += kThreads / kChannels)
      finish_row(row, {p[row][channel], p[row][channel + kChannels]});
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
  run_epilogue<typename Format::Value>(params, tile, shared.accumulators);
}

template <typename Format, typename Shape>
void launch_blocks(void* stream, const Params& params) {
  cuda::launch(multiply_packed<Format, Shape>,
               {most_tiles(params.groups, params.groups.rows, Shape::kTileRows) * params.tile_cols, kThreads,
                sizeof(Shape)},
               stream, params);
}

constexpr int64_t kMostLowMeanRows = 24;

bool takes_tall_tiles(const GroupTable& groups) {
  return groups.likely_rows() > kMostLowMeanRows * groups.count &&
         std::cmp_greater_equal(cuda::current_device().max_shared_bytes, sizeof(Block<true>));
}

// With a row or so, dequantizing is all the work, and a short sum leaves a tile's pipeline empty.
bool is_for_tiles(const Problem& product) {
  const GroupTable& groups = product.groups;
  const bool is_short = product.a.matrix().cols * bits_of(product.b) <= 2 * 8 * kStepBytes;
  return product.a.dtype() == DType::kBFloat16 && !product.rounds_rows && fits_tiles(product) &&
         groups.likely_rows() > (is_short ? kMostLowMeanRows : 1) * groups.count;
}

void run_in_tiles(void* stream, const Problem& product) {
  const Params params = tiled(product);
  quant::dispatch_family(product.b.quantized->format.family, [&]<Family kFamily>() {
    using Format = Codec<kFamily, BFloat16>;
    if (takes_tall_tiles(product.groups)) return launch_blocks<Format, Block<true>>(stream, params);
    launch_blocks<Format, Block<false>>(stream, params);
  });
}

}  // namespace
}  // namespace turnout::gemm::packed

void turnout::gemm::sm80::run_packed(void* stream, const Problem& first) {
  for (const Problem* product = &first; product != nullptr; product = product->next) {
    if (packed::is_for_tiles(*product)) {
      packed::run_in_tiles(stream, *product);
    } else {
      run_streaming(stream, *product, product != &first);
    }
  }
}
