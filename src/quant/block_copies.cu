// The column-wise copy, on any GPU. A block takes a few tiles of one band, and a warp 32 columns of each.
#include "cuda/each.cuh"
#include "cuda/packed.cuh"
#include "cuda/ptx/memory.cuh"
#include "quant/block_copies.h"
#include "quant/patch.cuh"

namespace turnout {

template void for_each_item_gpu(void*, int64_t, const quant::QuantizeRows&);

namespace quant {
namespace {

constexpr int kWarps = 4;
constexpr int kTilesPerBlock = 2;  // with four, gathering is a tenth slower on an H100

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

// `sources` count in 16 bytes from the start of x.
__device__ __forceinline__ void load_vectors(const Matrix& x, const RowNumbers<uint32_t>& sources, int rows,
                                             int column, Patch& patch) {
  const void* start = static_cast<const uint16_t*>(x.data) + column;
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    const void* source = ptx::mad_wide(sources[i], 16, start);
    patch[i] = {};
    if (i < rows) patch[i] = bit_cast<Words<16>>(__ldg(static_cast<const uint4*>(source)));
  }
}

__device__ __forceinline__ void load_elements(const Matrix& x, const RowNumbers<uint32_t>& sources, int rows,
                                              int column, Patch& patch) {
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    const uint32_t source = sources[i];
    patch[i] = i < rows ? load_pairs<Words<16>>(x, false, source, column) : Words<16>{};
  }
}

__device__ __forceinline__ void load_codes(const Matrix& x, const Band& band, int rows, int column,
                                           Patch& patch) {
  const RowNumbers<uint32_t> scales(
      band, [&](int row) { return twice(*scale_behind(x, row, column / kTileSide)); });
  const uint8_t* start = code_at(x, band.first_row + first_row_of_lane(), column);
  Words<8> codes[kRunLength] = {};
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    const void* source = ptx::mad_wide(i, static_cast<uint32_t>(x.row_stride), start);
    if (i < rows) codes[i] = bit_cast<Words<8>>(__ldg(static_cast<const uint2*>(source)));
  }
  dispatch_fp8(x.dtype, [&]<typename Fp8>() {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      const uint32_t scale = scales[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float low, high;
        decode_fp8_pair<Fp8>(codes[i].words[j / 2] >> (j % 2 * 16), low, high);
        patch[i].words[j] = pair_product(cuda::pack_pair<BFloat16>(low, high), scale);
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

// That of the lane's column number lane / 4.
__device__ __forceinline__ PowerScale own_scale(const Pairs& amaxes, uint32_t tile_amax, DType type) {
  const int own = lane_index() / kQuad;
  const uint32_t* words = amaxes.words;
  const uint32_t pair = own < 4 ? (own < 2 ? words[0] : words[1]) : (own < 6 ? words[2] : words[3]);
  return fp8_power_scale(shared_amax(pair >> (own % 2 * 16) & 0xFFFFU, tile_amax), type);
}

// Blocks go down the bands first, so that the columns of gathered tokens stay in L2 for all their slots.
template <bool kFromCodes>
__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    quantize_columns(const __grid_constant__ QuantizeColumns job, bool in_vectors) {
  __shared__ StagedCodes staging[kWarps];
  __shared__ uint32_t exchange[2][kWarps];
  ptx::await_previous_kernel();
  const int64_t band_index = blockIdx.x % job.band_count;
  const Band band = job.bands[band_index];
  if (band.rows == 0) return;
  const auto columns = static_cast<int>(job.x.cols);
  const int first_tile = blockIdx.x / job.band_count * kTilesPerBlock;
  const int end_tile = min(first_tile + kTilesPerBlock, pieces(columns, kTileSide));
  const auto step = static_cast<uint32_t>(in_vectors ? job.x.row_stride / kLaneColumns : 1);
  const RowNumbers<uint32_t> sources(band,
                                     [&](int row) { return kFromCodes ? 0 : job.source_row(row) * step; });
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
    } else if (in_vectors) {
      load_vectors(job.x, sources, rows, column, patch);
    } else {
      load_elements(job.x, sources, rows, column, patch);
    }
    Pairs amaxes{};
    const uint32_t tile_amax = measure(patch, amaxes, exchange[tile % 2]);
    const PowerScale scale = own_scale(amaxes, tile_amax, job.codes.dtype);
    if (column < columns) job.scales[band_index * columns + column + lane / kQuad] = scale.stored;
    const auto multiplier = [&](int j) {
      return __shfl_sync(kAllLanes, __float_as_uint(scale.multiplier), j * kQuad + lane % kQuad);
    };
    dispatch_fp8(job.codes.dtype, [&]<typename Fp8>() {
      staged.put<Fp8>(patch, [&](int j) { return highs_of(multiplier(j), multiplier(j + 1)); });
    });
    staged.store(job.codes.at<uint8_t>(warp_column, band_index * kTileSide), job.codes.row_stride,
                 columns - warp_column, kTileSide);
  }
}

}  // namespace

void quantize_columns_on_gpu(void* stream, const QuantizeColumns& job) {
  const int64_t blocks = job.band_count * ceil_div<int64_t>(job.x.cols, kTilesPerBlock * kTileSide);
  const bool in_vectors = job.x.rows_aligned() && job.x.row_stride >= 0 &&
                          job.x.rows * job.x.row_stride / kLaneColumns <= UINT32_MAX;
  cuda::launch(job.x.dtype == DType::kBFloat16 ? quantize_columns<false> : quantize_columns<true>,
               {blocks, kWarps * kWarpSize}, stream, job, in_vectors);
}

}  // namespace quant
}  // namespace turnout
