// The column-wise copy, on any GPU. A block takes a few tiles of one band, and a warp 32 columns of each. A
// thread holds 16 rows of 8 columns, and so a run of each of those columns, with nothing to transpose.
#include "cuda/each.cuh"
#include "cuda/packed.cuh"
#include "quant/block_copies.h"

namespace turnout {

template void for_each_item_gpu(void*, int64_t, const quant::QuantizeRows&);

namespace quant {
namespace {

constexpr int kWarps = 4;
constexpr int kTilesPerBlock = 2;  // with four, gathering is a tenth slower on an H100
constexpr int kLaneColumns = 8;
constexpr int kQuad = kWarpSize / kLaneColumns;  // the lanes that hold the same rows

using Patch = Words<16>[kRunLength];

// A number for each row of the band. The lanes of a quad hold four each of their sixteen.
template <typename T>
struct RowNumbers {
  T held[kQuad];

  template <typename Load>
  __device__ __forceinline__ RowNumbers(const Band& band, Load&& load) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int row = kQuad * lane_index() + i;
      held[i] = row < band.rows ? load(band.first_row + row) : T{};
    }
  }

  __device__ __forceinline__ T operator[](int i) const {
    return __shfl_sync(kAllLanes, held[i % kQuad], i / kQuad, kQuad);
  }
};

__device__ __forceinline__ int first_row_of_lane() { return lane_index() / kQuad * kRunLength; }

template <bool kAligned>
__device__ __forceinline__ void load_values(const Matrix& x, const RowNumbers<int32_t>& sources, int rows,
                                            int column, Patch& patch) {
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    const int32_t source = sources[i];
    patch[i] = i < rows ? load_pairs<Words<16>>(x, kAligned, source, column) : Words<16>{};
  }
}

__device__ __forceinline__ void load_codes(const Matrix& x, const Band& band, int rows, int column,
                                           Patch& patch) {
  const RowNumbers<float> scales(band, [&](int row) { return *scale_behind(x, row, column / kTileSide); });
  Words<8> codes[kRunLength];
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    codes[i] = i < rows ? load_aligned<Words<8>>(code_at(x, band.first_row + first_row_of_lane() + i, column))
                        : Words<8>{};
  }
  dispatch_fp8(x.dtype, [&]<typename Fp8>() {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      const float scale = scales[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float low, high;
        decode_fp8_pair<Fp8>(codes[i].words[j / 2] >> (j % 2 * 16), low, high);
        patch[i].words[j] = cuda::pack_pair<BFloat16>(low * scale, high * scale);
      }
    }
  });
}

// Returns the tile's amax. `exchange` must not be that of the previous tile, which a warp may still be
// reading.
__device__ __forceinline__ uint32_t measure(const Patch& patch, Pairs& amaxes, uint32_t (&exchange)[kWarps]) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    uint32_t& pair = amaxes.words[j];
#pragma unroll
    for (const Words<16>& row : patch) pair = larger_magnitudes(pair, row.words[j]);
#pragma unroll
    for (int distance = kQuad; distance < kWarpSize; distance *= 2)
      pair = larger_magnitudes(pair, __shfl_xor_sync(kAllLanes, pair, distance));
  }
  const uint32_t of_warp = __reduce_max_sync(kAllLanes, amax_of(amaxes));
  if (lane_index() == 0) exchange[warp_index()] = of_warp;
  __syncthreads();
  return max(max(exchange[0], exchange[1]), max(exchange[2], exchange[3]));
}

// A warp's codes pass through here, so that they leave in whole lines of memory.
struct StagedCodes {
  uint4 runs[kWarpSize][kRunsPerTile];

  __device__ __forceinline__ uint4& at(int column, int run) {
    return runs[column][run ^ (column / kLaneColumns * 2)];
  }
};

// Returns the scale of the lane's column number lane / 4.
template <typename Fp8>
__device__ __forceinline__ float encode(const Patch& patch, const Pairs& amaxes, uint32_t tile_amax,
                                        DType type, StagedCodes& staged) {
  const int run = lane_index() / kQuad;
  float own_scale = 0;
#pragma unroll
  for (int j = 0; j < kLaneColumns; ++j) {
    const uint32_t amax = amaxes.words[j / 2] >> (j % 2 * 16) & 0xFFFFU;
    const PowerScale scale = fp8_power_scale(shared_amax(amax, tile_amax), type);
    if (j == run) own_scale = scale.stored;
    const auto value = [&](int i) {
      const uint32_t pair = patch[i].words[j / 2];
      return (j % 2 == 0 ? low_of(pair) : high_of(pair)) * scale.multiplier;
    };
    const auto word = [&](int i) {
      return lows_of(encode_fp8_pair<Fp8>(value(i), value(i + 1)),
                     encode_fp8_pair<Fp8>(value(i + 2), value(i + 3)));
    };
    staged.at(lane_index() % kQuad * kLaneColumns + j, run) = {word(0), word(4), word(8), word(12)};
  }
  return own_scale;
}

// Blocks go down the bands first, so that the columns of gathered tokens stay in L2 for all their slots.
template <bool kFromCodes>
__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    quantize_columns(const __grid_constant__ QuantizeColumns job, bool aligned) {
  __shared__ StagedCodes staging[kWarps];
  __shared__ uint32_t exchange[2][kWarps];
  ptx::await_previous_kernel();
  const int64_t band_index = blockIdx.x % job.band_count;
  const Band band = job.bands[band_index];
  if (band.rows == 0) return;
  const auto columns = static_cast<int>(job.x.cols);
  const int first_tile = blockIdx.x / job.band_count * kTilesPerBlock;
  const int end_tile = min(first_tile + kTilesPerBlock, pieces(columns, kTileSide));
  const RowNumbers<int32_t> sources(band, [&](int row) { return kFromCodes ? row : job.source_row(row); });
  StagedCodes& staged = staging[warp_index()];
  const int lane = lane_index();
#pragma unroll 1
  for (int tile = first_tile; tile < end_tile; ++tile) {
    const int warp_column = tile * kTileSide + warp_index() * kWarpSize;
    const int column = warp_column + lane % kQuad * kLaneColumns;
    const int rows = column < columns ? band.rows - first_row_of_lane() : 0;
    Patch patch;
    if constexpr (kFromCodes) {
      load_codes(job.x, band, rows, column, patch);
    } else if (aligned) {
      load_values<true>(job.x, sources, rows, column, patch);
    } else {
      load_values<false>(job.x, sources, rows, column, patch);
    }
    Pairs amaxes{};
    const uint32_t tile_amax = measure(patch, amaxes, exchange[tile % 2]);
    dispatch_fp8(job.codes.dtype, [&]<typename Fp8>() {
      const float scale = encode<Fp8>(patch, amaxes, tile_amax, job.codes.dtype, staged);
      if (column < columns) job.scales[band_index * columns + column + lane / kQuad] = scale;
    });
    __syncwarp();
    auto* target = static_cast<uint8_t*>(job.codes.data) + band_index * kTileSide + lane % 8 * kRunLength;
#pragma unroll
    for (int first = 0; first < kWarpSize; first += 4) {
      const int line = first + lane / 8;
      if (warp_column + line < columns)
        __stcs(reinterpret_cast<uint4*>(target + (warp_column + line) * job.codes.row_stride),
               staged.at(line, lane % 8));
    }
  }
}

}  // namespace

void quantize_columns_on_gpu(void* stream, const QuantizeColumns& job) {
  const int64_t blocks = job.band_count * ceil_div<int64_t>(job.x.cols, kTilesPerBlock * kTileSide);
  cuda::launch(job.x.dtype == DType::kBFloat16 ? quantize_columns<false> : quantize_columns<true>,
               {blocks, kWarps * kWarpSize}, stream, job, job.x.rows_aligned());
}

}  // namespace quant
}  // namespace turnout
