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

template <Family kFamily>
__global__ void __launch_bounds__(kTileThreads, kTilesPerSm) round_tiles(QuantizeJob job, bool aligned) {
  job.out.format.family = kFamily;  // now a constant, which folds the layout's branches
  Shared<BFloat16>& shared = shared_memory<BFloat16>();
  const Tile tile = load_for_encoding<kFamily>(job, aligned, shared);
  if (tile.part.rows == 0) return;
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
      {job.out.tiles(), kTileThreads, sizeof(Shared<BFloat16>)}, stream, job, aligned);
}

}  // namespace turnout::quant
