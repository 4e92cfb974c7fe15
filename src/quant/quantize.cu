// Quantization on any GPU. A block owns one 128x128 tile: it brings the tile to shared memory once, and
// writes the codes and scales of both copies from there. Formats that scale by a part's amax first run a
// kernel that reads the tiles in the same way and only measures them.
#include "cuda/launch.h"
#include "quant/tile_steps.cuh"

namespace turnout::quant {
namespace {

template <typename T>
__global__ void __launch_bounds__(kTileThreads, kTilesPerSm) measure_parts(QuantizeJob job, bool aligned) {
  ptx::await_previous_kernel();
  const Tile tile = locate_tile(job, blockIdx.x);
  if (tile.part.rows > 0) measure_tile(job, tile, aligned, shared_memory<T>());
}

// Gathered rows are measured as tokens, which are fewer. A warp takes one.
template <typename T>
__global__ void __launch_bounds__(kTileThreads)
    measure_tokens(const __grid_constant__ QuantizeJob job, bool aligned) {
  constexpr int kVector = cuda::kVectorLength<T>;
  ptx::await_previous_kernel();
  const Matrix& x = job.x.first;
  const int64_t token = warp_in_grid();
  if (token >= x.rows) return;
  float amax = 0;
  const auto raise = [&](float value) {
    amax = job.amax_keeps_nans() ? at_least(amax, fabsf(value)) : update_amax(amax, value);
  };
  const int vectors = aligned ? static_cast<int>(x.cols) / kVector : 0;
#pragma unroll 4
  for (int i = lane_index(); i < vectors; i += kWarpSize) {
    float values[kVector];
    cuda::unpack_vector<T>(reinterpret_cast<const uint4*>(x.at<T>(token))[i], values);
#pragma unroll
    for (const float value : values) raise(value);
  }
  for (int col = vectors * kVector + lane_index(); col < x.cols; col += kWarpSize)
    raise(to_float(*x.at<T>(token, col)));
  job.token_amaxes[token] = warp_amax_bits(fminf(amax, INFINITY));
}

// A block takes a band.
__global__ void __launch_bounds__(kTileSide) gather_amaxes(const __grid_constant__ QuantizeJob job) {
  ptx::await_previous_kernel();
  const Tile tile = QuantizedTensor::tile_of(job.part_of_band[blockIdx.x], blockIdx.x, 0);
  if (tile.part.rows == 0) return;
  const int row = tile.part.first_row + tile.row + min(static_cast<int>(threadIdx.x), tile.rows() - 1);
  raise_amaxes(job, tile.part, __reduce_max_sync(kAllLanes, job.token_amaxes[job.source_row(row)]),
               lane_index());
}

// Writes a copy whose lines are stored as rows.
template <Family kFamily, bool kColumnwise, typename T>
__device__ __forceinline__ void encode_lines(const QuantizeJob& job, const Tile& tile, Shared<T>& shared) {
  constexpr int kRunsPerBlock = block_length(kFamily) / kRunLength;
  const Encoder<kFamily> encoder(job, tile, kColumnwise);
  const auto writer = encoder.writer(threadIdx.x % kRunsPerTile);
  StagedScales& staged = kColumnwise ? shared.col_scales : shared.row_scales;
  for_each_scaled_run<kColumnwise>(
      job, encoder, shared, [&](const Run& run, BlockScale scale, int line, int run_index) {
        if (run_index % kRunsPerBlock == 0) {
          if constexpr (kFamily == Family::kFp8) {
            encoder.store_float_scale(scale.stored, line);
          } else {
            staged.bytes[line][run_index / kRunsPerBlock] = scale.stored;
          }
        }
        writer.store(line, encoder.encode(run, scale.multiplier, line, run_index));
      });
}

// Writes MXFP8's column-wise copy, which is not transposed. A thread takes 16 rows of four columns, and finds
// the other 16 rows of their blocks in the other half of its warp.
template <typename Fp8, typename T>
__device__ __forceinline__ void encode_mxfp8_columns(const QuantizeJob& job, const Tile& tile,
                                                     Shared<T>& shared) {
  const Encoder<Family::kMxFp8> encoder(job, tile, true);
  const int col = threadIdx.x / 32 % 2 * 64 + threadIdx.x % 16 * 4;
  const CodeWriter<Words<4>> writer(encoder.target(), tile.row, tile.col + col);
#pragma unroll 1
  for (int block = threadIdx.x / 64; block < kTileSide / 32; block += kTileThreads / 64) {
    const int top = block * 32 + threadIdx.x / 16 % 2 * kRunLength;
    float values[4];
    float amaxes[4] = {};
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      shared.tile.template read<4>(top + i, col, values);
#pragma unroll
      for (int j = 0; j < 4; ++j) amaxes[j] = update_amax(amaxes[j], values[j]);
    }
    float multipliers[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const BlockScale scale = encoder.scale_for(fmaxf(amaxes[j], __shfl_xor_sync(kAllLanes, amaxes[j], 16)));
      multipliers[j] = scale.multiplier;
      if (top % 32 == 0) shared.col_scales.bytes[col + j][block] = scale.stored;
    }
#pragma unroll 4
    for (int i = 0; i < kRunLength; ++i) {
      shared.tile.template read<4>(top + i, col, values);
      writer.store(top + i, {{encode_fp8_word<Fp8, 1>(values, multipliers)}});
    }
  }
}

// Threads take lines in the swizzled order, in which their words are consecutive.
template <Family kFamily>
__device__ __forceinline__ void store_scales(const QuantizeJob& job, const Tile& tile, bool columnwise,
                                             const StagedScales& staged) {
  if (!job.out.copy(columnwise).present) return;
  const Encoder<kFamily> encoder(job, tile, columnwise);
  const int line = job.out.swizzled ? threadIdx.x % 4 * 32 + threadIdx.x / 4 : threadIdx.x;
#pragma unroll
  for (int quad = 0; quad < kTileSide / block_length(kFamily) / 4; ++quad) {
    encoder.store_scale_quad(load_aligned<Words<4>>(&staged.bytes[line][4 * quad]), line, quad);
  }
}

template <Family kFamily, typename T>
__global__ void __launch_bounds__(kTileThreads, kTilesPerSm) quantize_tiles(QuantizeJob job, bool aligned) {
  job.out.format.family = kFamily;  // now a constant, which folds the layout's branches
  Shared<T>& shared = shared_memory<T>();
  ptx::await_previous_kernel();
  const Tile tile = tile_to_encode(job);
  if (tile.part.rows == 0) return;
  load_for_encoding<kFamily>(job, tile, aligned, shared, [] {});
  if (job.out.row.present) encode_lines<kFamily, false>(job, tile, shared);
  if (job.out.col.present) {
    if constexpr (kFamily != Family::kMxFp8) {
      encode_lines<kFamily, true>(job, tile, shared);
    } else if (job.out.format.e5m2) {
      encode_mxfp8_columns<E5M2>(job, tile, shared);
    } else {
      encode_mxfp8_columns<E4M3>(job, tile, shared);
    }
  }
  if constexpr (kFamily != Family::kFp8) {
    __syncthreads();
    store_scales<kFamily>(job, tile, false, shared.row_scales);
    store_scales<kFamily>(job, tile, true, shared.col_scales);
  }
}

}  // namespace

void run_on_gpu(void* stream, const QuantizeJob& job) {
  if (job.out.format.is_for_weights()) return quantize_weights_on_gpu(stream, job);
  prepare_on_gpu(stream, job.out, job.part_of_band, job.measured_tiles);
  dispatch_float(job.x.first.dtype, [&]<typename T>() {
    const bool aligned = job.x.first.rows_aligned() && job.x.stride * sizeof(T) % 16 == 0;
    const cuda::LaunchShape shape{
        .blocks = job.out.tiles(), .threads = kTileThreads, .shared_bytes = sizeof(Shared<T>)};
    if (job.token_amaxes != nullptr) {
      cuda::launch(measure_tokens<T>,
                   {ceil_div<int64_t>(job.x.first.rows, kTileThreads / kWarpSize), kTileThreads}, stream, job,
                   aligned);
      cuda::launch(gather_amaxes, {job.out.bands, kTileSide}, stream, job);
    } else if (job.out.format.needs_part_amax() && job.measured_tiles == nullptr) {
      cuda::launch(measure_parts<T>, shape, stream, job, aligned);
    }
    if (job.rounds()) return round_on_gpu(stream, job, aligned);
    dispatch_family(job.out.format.family, [&]<Family kFamily>() {
      if constexpr (kFamily != Family::kInt4)
        cuda::launch(quantize_tiles<kFamily, T>, shape, stream, job, aligned);
    });
  });
}

}  // namespace turnout::quant
