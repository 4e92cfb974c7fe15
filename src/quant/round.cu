// Quantizes and dequantizes in one pass, for tensor cores that multiply a format's values as bfloat16. A
// block replaces its tile's values in shared memory, and stores the tile.
#include "cuda/launch.h"
#include "quant/round.h"
#include "quant/tile_steps.cuh"

namespace turnout::quant {
namespace {

template <Family kFamily, bool kColumnwise>
__device__ __forceinline__ void round_lines(const QuantizeJob& job, const Tile& tile,
                                            Shared<BFloat16>& shared) {
  const Encoder<kFamily> encoder(job, tile, kColumnwise);
  for_each_scaled_run<kColumnwise>(
      job, encoder, shared, [&](const Run& run, BlockScale scale, int line, int run_index) {
        shared.tile.replace<kColumnwise>(rounded_run(job, encoder, run, scale, line, run_index), line,
                                         run_index);
      });
}

struct Task {
  Tile tile;
  bool measures;
};

// Each part has two blocks for each tile. The first half measure the tiles, and the others then round them
// from the last one back, while L2 still has them. So a block waits only for blocks that started before it.
__device__ __forceinline__ Task task_of_block(const QuantizeJob& job) {
  const uint32_t width = job.out.tiles_per_band();
  const uint32_t band = blockIdx.x / (2 * width);
  const Part part = job.out.is_split ? job.part_of_band[band] : job.out.batch_of(band);
  const uint32_t tiles = pieces(part.rows, kTileSide) * width;
  const uint32_t place = blockIdx.x - 2 * width * part.first_band;
  const uint32_t index = place < tiles ? place : 2 * tiles - 1 - place;
  return {QuantizedTensor::tile_of(part, part.first_band + index / width, index % width), place < tiles};
}

template <Family kFamily>
__global__ void __launch_bounds__(kTileThreads, kTilesPerSm) round_tiles(QuantizeJob job, bool aligned) {
  job.out.format.family = kFamily;  // now a constant, which folds the layout's branches
  Shared<BFloat16>& shared = shared_memory<BFloat16>();
  ptx::await_previous_kernel();
  const bool measures_too = kFamily == Family::kNvFp4 && job.measured_tiles != nullptr;
  const auto [tile, measures] = measures_too ? task_of_block(job) : Task{tile_to_encode(job), false};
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
  if (job.out.col.present) {
    round_lines<kFamily, true>(job, tile, shared);
  } else {
    round_lines<kFamily, false>(job, tile, shared);
  }
  shared.tile.store(job.rounded_tile(tile));
}

}  // namespace

void round_on_gpu(void* stream, const QuantizeJob& job, bool aligned) {
  cuda::launch(
      job.out.format.family == Family::kNvFp4 ? round_tiles<Family::kNvFp4> : round_tiles<Family::kMxFp8>,
      {job.out.tiles() * (job.measured_tiles != nullptr ? 2 : 1), kTileThreads, sizeof(Shared<BFloat16>)},
      stream, job, aligned);
}

}  // namespace turnout::quant
