// Quantizes and dequantizes in one pass, for tensor cores that multiply a format's values as bfloat16. A
// block loads its tile once for both copies. The row-wise one leaves from registers. The column-wise one then
// replaces the values in shared memory, and leaves as a tile.
#include "cuda/launch.h"
#include "quant/round.h"
#include "quant/tile_steps.cuh"

namespace turnout::quant {
namespace {

// Eight lanes hold a row, 32 bytes each. Its halves trade chunks, so that a store writes whole lines of L2.
template <Family kFamily>
__device__ __forceinline__ void round_rows(const QuantizeJob& job, const Tile& tile,
                                           Shared<BFloat16>& shared) {
  constexpr int kHalf = kRunsPerTile / 2;
  constexpr int kChunk = cuda::kVectorLength<BFloat16>;
  const Encoder<kFamily> encoder(job, tile, false);
  const Matrix to = job.rounded_tile(tile, false);
  const bool is_right = (threadIdx.x & kHalf) != 0;
  const int col = threadIdx.x % kHalf * kRunLength + (is_right ? kChunk : 0);
  auto* const top = reinterpret_cast<uint4*>(static_cast<BFloat16*>(to.data) + col);
  const auto chunks_per_row = static_cast<int>(to.row_stride / kChunk);
  const int room = static_cast<int>(to.cols) - col;
  for_each_scaled_run<false>(
      job, encoder, shared, [&](const Run& run, BlockScale scale, int line, int run_index) {
        const Pairs own = rounded_run(job, encoder, run, scale, line, run_index);
        Words<16> left;
        Words<16> right;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t traded =
              __shfl_xor_sync(kAllLanes, is_right ? own.words[i] : own.words[4 + i], kHalf);
          left.words[i] = is_right ? traded : own.words[i];
          right.words[i] = is_right ? own.words[4 + i] : traded;
        }
        job.for_each_place(tile, line, [&](int row) {
          uint4* target = top + int64_t{row} * chunks_per_row;
          if (room > 0) __stcs(target, bit_cast<uint4>(left));
          if (room > kTileSide / 2) __stcs(target + kTileSide / 2 / kChunk, bit_cast<uint4>(right));
        });
      });
}

template <Family kFamily>
__device__ __forceinline__ void round_columns(const QuantizeJob& job, const Tile& tile,
                                              Shared<BFloat16>& shared) {
  const Encoder<kFamily> encoder(job, tile, true);
  if (job.out.row.present) __syncthreads();  // all rows have been read
  for_each_scaled_run<true>(job, encoder, shared,
                            [&](const Run& run, BlockScale scale, int line, int run_index) {
                              shared.tile.replace_column_run(
                                  rounded_run(job, encoder, run, scale, line, run_index), line, run_index);
                            });
  shared.tile.store(job.rounded_tile(tile, true));
}

struct Task {
  Tile tile;
  bool measures;
};

// Each part has two blocks for each tile. The first half measure the tiles, and the others then round them
// from the last one back, while L2 still has them. Blocks are numbered as they start, which need not be in
// the order of their indices, so one waits only for blocks that are running or done.
__device__ __forceinline__ Task draw_task(const QuantizeJob& job, uint32_t& ticket) {
  if (threadIdx.x == 0) ticket = atomicAdd(job.measured_tiles + job.out.parts, 1);
  __syncthreads();
  const uint32_t width = job.out.tiles_per_band();
  const uint32_t band = ticket / (2 * width);
  const Part part = job.out.is_split ? job.part_of_band[band] : job.out.batch_of(band);
  const uint32_t tiles = pieces(part.rows, kTileSide) * width;
  const uint32_t place = ticket - 2 * width * part.first_band;
  const uint32_t index = place < tiles ? place : 2 * tiles - 1 - place;
  return {QuantizedTensor::tile_of(part, part.first_band + index / width, index % width), place < tiles};
}

template <Family kFamily>
__global__ void __launch_bounds__(kTileThreads, kTilesPerSm) round_tiles(QuantizeJob job, bool aligned) {
  job.out.format.family = kFamily;  // now a constant, which folds the layout's branches
  if (kFamily != Family::kMxFp8) job.positions = nullptr;
  Shared<BFloat16>& shared = shared_memory<BFloat16>();
  ptx::await_previous_kernel();
  const bool measures_too = kFamily == Family::kNvFp4 && job.measured_tiles != nullptr;
  const auto [tile, measures] =
      measures_too ? draw_task(job, shared.ticket) : Task{tile_to_encode(job), false};
  if (tile.part.rows == 0) return;
  if (measures) {
    measure_tile(job, tile, aligned, shared);
    __syncwarp();
    if (threadIdx.x == 0) ptx::add_release(job.measured_tiles + tile.part.index, 1);
    return;
  }
  load_for_encoding<kFamily>(job, tile, aligned, shared, [&] {
    if (!measures_too) return;
    const uint32_t tiles = pieces(tile.part.rows, kTileSide) * job.out.tiles_per_band();
    while (threadIdx.x == 0 && ptx::load_acquire(job.measured_tiles + tile.part.index) != tiles)
      __nanosleep(100);
    __syncthreads();
  });
  if (job.out.row.present) round_rows<kFamily>(job, tile, shared);
  if (job.out.col.present) round_columns<kFamily>(job, tile, shared);
}

}  // namespace

void round_on_gpu(void* stream, const QuantizeJob& job, bool aligned) {
  cuda::launch(
      job.out.format.family == Family::kNvFp4 ? round_tiles<Family::kNvFp4> : round_tiles<Family::kMxFp8>,
      {job.out.tiles() * (job.measured_tiles != nullptr ? 2 : 1), kTileThreads, sizeof(Shared<BFloat16>)},
      stream, job, aligned);
}

}  // namespace turnout::quant
