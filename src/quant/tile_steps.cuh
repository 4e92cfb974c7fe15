// What the kernels that quantize a tile have in common: their shared memory, and the way to each run's scale.
#pragma once

#include "core/math.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/warp.h"
#include "quant/encoder.h"
#include "quant/hadamard.h"
#include "quant/shared_tile.cuh"

namespace turnout::quant {

// A tile's 8-bit scales, gathered so that they leave as whole words.
struct alignas(4) StagedScales {
  uint8_t bytes[kTileSide][kRunsPerTile];
};

template <typename T>
struct Shared {
  SharedTile<T> tile;
  StagedScales row_scales;
  StagedScales col_scales;
  uint32_t square_amax[kRunsPerTile * kRunsPerTile];  // bits, which order as magnitudes do
  float nvfp4_multipliers[2][kTileThreads];  // by copy and scale code: a look-up for a division per run
  uint32_t ticket;
};

template <typename T>
__device__ Shared<T>& shared_memory() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<Shared<T>*>(memory);
}

// Gathered tokens are taken in slabs of columns, each of which stays in L2 for all their slots.
__device__ __forceinline__ Tile locate_tile(const QuantizeJob& job, uint32_t index) {
  const uint32_t tiles_per_band = job.out.tiles_per_band();
  const uint32_t width = job.order == nullptr ? tiles_per_band : 2 - tiles_per_band % 2;
  uint32_t band = index / width;
  uint32_t column = index - band * width;
  if (job.order != nullptr) {
    column += band / job.out.bands * width;
    band %= job.out.bands;
  }
  const Part part = job.out.is_split ? job.part_of_band[band] : job.out.batch_of(band);
  return QuantizedTensor::tile_of(part, band, column);
}

__device__ __forceinline__ uint32_t warp_amax_bits(float amax) {
  return __reduce_max_sync(kAllLanes, __float_as_uint(amax));
}

// Thread 0 raises that of the row-wise copy, and thread 1 the other's.
__device__ __forceinline__ void raise_amaxes(const QuantizeJob& job, const Part& part, uint32_t bits,
                                             int thread) {
  auto* amaxes = static_cast<uint32_t*>(thread == 0 ? job.out.row.global.data : job.out.col.global.data);
  if (thread < 2 && amaxes != nullptr) atomicMax(amaxes + part.index, bits);
}

// Raises the amaxes of the tile's part, in threads 0 and 1.
template <typename T>
__device__ __forceinline__ void measure_tile(const QuantizeJob& job, const Tile& tile, bool aligned,
                                             Shared<T>& shared) {
  if (threadIdx.x < 2) shared.square_amax[threadIdx.x] = 0;
  shared.tile.start_loading(job, tile, aligned);
  shared.tile.finish_loading();

  // A NaN that is kept becomes infinity. The transform spreads it over its run.
  const auto raise = [&](float& amax, const Run& run) {
    if (!job.amax_keeps_nans()) return void(amax = fmaxf(amax, amax_of(run)));
#pragma unroll
    for (const float value : run.values) amax = at_least(amax, fabsf(value));
  };
  float plain = 0;
  float transformed = 0;
  if (job.out.hadamard) {
    shared.tile.for_each_column_run([&](Run& run, int, int) {
      if (job.out.row.present) raise(plain, run);
      hadamard_transform(run, job.out.unsigned_hadamard);
      raise(transformed, run);
    });
  } else {
    shared.tile.for_each_row_run([&](const Run& run, int, int) { raise(plain, run); });
  }
  const uint32_t row_bits = warp_amax_bits(fminf(plain, INFINITY));
  const uint32_t col_bits =
      job.out.hadamard ? warp_amax_bits(fminf(round_to<BFloat16>(transformed), INFINITY)) : row_bits;
  const int lane = threadIdx.x % 32;
  if (lane < 2) atomicMax(&shared.square_amax[lane], lane == 0 ? row_bits : col_bits);
  __syncthreads();
  raise_amaxes(job, tile.part, shared.square_amax[threadIdx.x % 2], threadIdx.x);
}

// Where the amax of the square block around a run is kept.
template <Family kFamily>
__device__ int square_index(int line, int run, bool columnwise) {
  if (kFamily == Family::kFp8) return 0;
  return columnwise ? run * kRunsPerTile + line / kRunLength : line / kRunLength * kRunsPerTile + run;
}

template <Family kFamily, typename T>
__device__ void measure_squares(Shared<T>& shared) {
  shared.tile.for_each_row_run([&](const Run& run, int line, int run_index) {
    atomicMax(&shared.square_amax[square_index<kFamily>(line, run_index, false)],
              __float_as_uint(amax_of(run)));
  });
  __syncthreads();
}

// Over the lanes that hold the runs of one block of a line.
template <Family kFamily>
__device__ float line_block_amax(const Run& run) {
  float amax = amax_of(run);
#pragma unroll
  for (int distance = 1; distance < block_length(kFamily) / kRunLength; distance *= 2) {
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  }
  return amax;
}

__device__ __forceinline__ void tabulate_multipliers(const QuantizeJob& job, const Tile& tile,
                                                     bool columnwise, float* multipliers) {
  if (!job.out.copy(columnwise).present) return;
  const Encoder<Family::kNvFp4> encoder(job, tile, columnwise);
  multipliers[threadIdx.x] = encoder.nvfp4_scaling().multiplier_for(threadIdx.x);
}

template <Family kFamily>
__device__ __forceinline__ BlockScale block_scale(const Encoder<kFamily>& encoder, float amax,
                                                  const float* nvfp4_multipliers) {
  if (kFamily != Family::kNvFp4) return encoder.scale_for(amax);
  const uint32_t code = encoder.nvfp4_scaling().code_for(amax);
  return {nvfp4_multipliers[code], code};
}

// After measuring, the last tiles are still in L2.
__device__ __forceinline__ Tile tile_to_encode(const QuantizeJob& job) {
  return locate_tile(job, job.out.format.needs_part_amax() ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// Brings the tile to shared memory. The part's amax is not read before await_amax().
template <Family kFamily, typename T, typename Await>
__device__ __forceinline__ void load_for_encoding(const QuantizeJob& job, const Tile& tile, bool aligned,
                                                  Shared<T>& shared, Await&& await_amax) {
  if (threadIdx.x < kRunsPerTile * kRunsPerTile) shared.square_amax[threadIdx.x] = 0;
  shared.tile.start_loading(job, tile, aligned);
  await_amax();
  if constexpr (kFamily == Family::kNvFp4) {
    tabulate_multipliers(job, tile, false, shared.nvfp4_multipliers[0]);
    tabulate_multipliers(job, tile, true, shared.nvfp4_multipliers[1]);
  }
  shared.tile.finish_loading();
  if (job.out.format.blocking == Blocking::kSquare) measure_squares<kFamily>(shared);
}

// Calls body(run, scale, line, run_index) for one copy, after any transform.
template <bool kColumnwise, Family kFamily, typename T, typename Body>
__device__ __forceinline__ void for_each_scaled_run(const QuantizeJob& job, const Encoder<kFamily>& encoder,
                                                    Shared<T>& shared, Body&& body) {
  constexpr bool kHasSquares = kFamily == Family::kNvFp4 || kFamily == Family::kFp8;
  constexpr bool kMayTransform = kColumnwise && kFamily == Family::kNvFp4;
  const auto scale = [&](Run& run, int line, int run_index) {
    if (kMayTransform && job.out.hadamard) rounded_hadamard_transform(run, job.out.unsigned_hadamard);
    float amax = encoder.part_amax();
    if (kHasSquares && job.out.format.blocking == Blocking::kSquare) {
      amax = __uint_as_float(shared.square_amax[square_index<kFamily>(line, run_index, kColumnwise)]);
    } else if (!job.out.format.scales_whole_parts()) {
      amax = line_block_amax<kFamily>(run);
    }
    body(run, block_scale(encoder, amax, shared.nvfp4_multipliers[kColumnwise]), line, run_index);
  };
  if constexpr (kColumnwise) {
    shared.tile.for_each_column_run(scale);
  } else {
    shared.tile.for_each_row_run(scale);
  }
}

}  // namespace turnout::quant
