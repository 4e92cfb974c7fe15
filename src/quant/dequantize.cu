// Dequantization and the conversion of scales on any GPU: a block per tile, running the CPU backend's code.
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "quant/squares.h"

namespace turnout::quant {
namespace {

constexpr int kThreads = 256;
// Two squares each: finding a tile takes nearly as many instructions as a square.
constexpr int kSquareThreads = kSquaresPerTile / 2;

__device__ __forceinline__ int own_band(const QuantizedTensor& tensor) {
  return blockIdx.x / tensor.tiles_per_band();
}

__device__ __forceinline__ Tile own_tile(const QuantizedTensor& tensor) {
  const int band = own_band(tensor);
  return QuantizedTensor::tile_of(tensor.part_of(band), band, blockIdx.x % tensor.tiles_per_band());
}

// A thread decodes one piece at a time, which alone would keep too few loads in flight.
__device__ __forceinline__ void prefetch_row_codes(const QuantizedTensor& tensor, const Tile& tile) {
  const PartCopy from = tensor.part_copy(tile.part, false);
  const int row = threadIdx.x / 2;
  const int byte = tensor.format.code_bytes(tile.col + threadIdx.x % 2 * (kTileSide / 2));
  if (row < tile.rows() && byte < from.code_bytes)
    ptx::prefetch_l2_if(true, from.codes + (tile.row + row) * from.pitch + byte);
}

__device__ __forceinline__ Tile begin_tile(const DequantizeJob& job, int threads) {
  Tile tile = own_tile(job.from);
  clear_after_splits(job, own_band(job.from), tile.col, threadIdx.x, threads);
  tile.part = job.written(tile.part);
  return tile;
}

template <Family kFamily, Walk kWalk, typename T>
__global__ void __launch_bounds__(kSquareThreads, 8) dequantize_squares(DequantizeJob job) {
  job.from.format.family = kFamily;
  job.out.first.dtype = kFloatType<T>;
  job.as_stored = kWalk == Walk::kTransposed;
  ptx::await_previous_kernel();
  const Tile tile = begin_tile(job, kSquareThreads);
  if (tile.part.rows == 0) return;
  const Squares<kFamily, kWalk, T> squares(job, tile.part);
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < kSquaresPerTile; index += kSquareThreads)
    squares.dequantize(tile, index);
}

template <Family kFamily>
__global__ void __launch_bounds__(kThreads, 4) dequantize_tiles(DequantizeJob job) {
  job.from.format.family = kFamily;  // now a constant, which folds the layout's branches
  ptx::await_previous_kernel();
  const Tile tile = begin_tile(job, kThreads);
  if (tile.part.rows == 0) return;
  if (job.columnwise) return dequantize_columns<kFamily>(job, tile, threadIdx.x, kThreads);
  prefetch_row_codes(job.from, tile);
  dequantize_rows<kFamily>(job, tile, threadIdx.x, kThreads);
}

__global__ void __launch_bounds__(kTileSide) convert_tiles(const __grid_constant__ ConvertJob job) {
  ptx::await_previous_kernel();
  const Tile tile = own_tile(job.to);
  if (tile.part.rows > 0) convert_tile(job, tile, threadIdx.x, kTileSide);
}

}  // namespace

void run_on_gpu(void* stream, const DequantizeJob& job) {
  const cuda::LaunchShape shape{.blocks = job.from.tiles(), .threads = kThreads};
  if (can_take_squares(job)) {
    return dispatch_squares(job, [&]<Family kFamily, Walk kWalk, typename T>() {
      cuda::launch(dequantize_squares<kFamily, kWalk, T>, {shape.blocks, kSquareThreads}, stream, job);
    });
  }
  dispatch_family(job.from.format.family,
                  [&]<Family kFamily>() { cuda::launch(dequantize_tiles<kFamily>, shape, stream, job); });
}

void run_on_gpu(void* stream, const ConvertJob& job) {
  prepare_on_gpu(stream, job.to, nullptr);
  cuda::launch(convert_tiles, {.blocks = job.to.tiles(), .threads = kTileSide}, stream, job);
}

}  // namespace turnout::quant
