// FP8 blocks of 128 bfloat16 values under a power-of-two scale, as the fused FP8 layer makes them. They have
// the bytes that Encoder gives, in a fraction of its instructions.
//
// A *team* works on a block of a row: on a GPU eight lanes, which hold a run each, and on the CPU one thread.
// All the teams of a warp must come to each of their calls, so one with nothing to do works on zeros.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "core/queue.h"
#include "cuda/warp.h"
#include "quant/scaling.h"
#include "quant/words.h"

namespace turnout::quant {

#ifdef __CUDA_ARCH__
inline constexpr int kRunsPerThread = 1;
#else
inline constexpr int kRunsPerThread = kRunsPerTile;
#endif

// A run of bfloat16 values, two in each word.
struct alignas(16) Pairs {
  uint32_t words[kRunLength / 2];
};

TURNOUT_HOST_DEVICE float low_of(uint32_t pair) { return bit_cast<float>(pair << 16); }
TURNOUT_HOST_DEVICE float high_of(uint32_t pair) { return bit_cast<float>(pair & 0xFFFF0000U); }
TURNOUT_HOST_DEVICE uint32_t lows_of(uint32_t a, uint32_t b) { return (a & 0xFFFFU) | b << 16; }
TURNOUT_HOST_DEVICE uint32_t highs_of(uint32_t a, uint32_t b) { return a >> 16 | (b & 0xFFFF0000U); }

#ifdef __CUDA_ARCH__
__device__ __forceinline__ __nv_bfloat162 as_halves(uint32_t pair) {
  return bit_cast<__nv_bfloat162_raw>(pair);
}
#endif

// For each half of the words. An amax is the bits of a bfloat16 magnitude, among which NaN is the largest.
TURNOUT_HOST_DEVICE uint32_t larger_magnitudes(uint32_t amaxes, uint32_t pair) {
#ifdef __CUDA_ARCH__
  return bit_cast<uint32_t>(__nv_bfloat162_raw(__hmax2_nan(as_halves(amaxes), __habs2(as_halves(pair)))));
#else
  return max_of(amaxes & 0x7FFFU, pair & 0x7FFFU) | max_of(amaxes & 0x7FFF0000U, pair & 0x7FFF0000U);
#endif
}

// For each half of the words, where the products need no rounding or are too small to matter.
TURNOUT_HOST_DEVICE uint32_t pair_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return bit_cast<uint32_t>(__nv_bfloat162_raw(__hmul2(as_halves(a), as_halves(b))));
#else
  return highs_of(bit_cast<uint32_t>(low_of(a) * low_of(b)), bit_cast<uint32_t>(high_of(a) * high_of(b)));
#endif
}

// For each half of the words. What NaN gives is not defined.
TURNOUT_HOST_DEVICE uint32_t clamp_pair(uint32_t pair, uint32_t least, uint32_t most) {
#ifdef __CUDA_ARCH__
  return bit_cast<uint32_t>(
      __nv_bfloat162_raw(__hmin2(__hmax2(as_halves(pair), as_halves(least)), as_halves(most))));
#else
  return highs_of(bit_cast<uint32_t>(clamp(low_of(pair), low_of(least), low_of(most))),
                  bit_cast<uint32_t>(clamp(high_of(pair), high_of(least), high_of(most))));
#endif
}

TURNOUT_HOST_DEVICE uint32_t saturate_pair(uint32_t pair, uint32_t amaxes) {
  return clamp_pair(pair, amaxes | 0x80008000U, amaxes);
}

// All ones in each half where `a` is below `b`.
TURNOUT_HOST_DEVICE uint32_t less_mask(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __hlt2_mask(as_halves(a), as_halves(b));
#else
  return (low_of(a) < low_of(b) ? 0xFFFFU : 0) | (high_of(a) < high_of(b) ? 0xFFFF0000U : 0);
#endif
}

// Two of a value that bfloat16 holds.
TURNOUT_HOST_DEVICE uint32_t twice(float value) {
  return highs_of(bit_cast<uint32_t>(value), bit_cast<uint32_t>(value));
}

// Of the even values, and of the odd ones.
TURNOUT_HOST_DEVICE uint32_t amaxes_of(const Pairs& run) {
  uint32_t amaxes = 0;
  TURNOUT_UNROLL
  for (const uint32_t pair : run.words) amaxes = larger_magnitudes(amaxes, pair);
  return amaxes;
}

TURNOUT_HOST_DEVICE uint32_t amax_of(const Pairs& run) {
  const uint32_t amaxes = amaxes_of(run);
  return max_of(amaxes & 0xFFFFU, amaxes >> 16);
}

// Of one amax, or of one in each half of the word.
TURNOUT_HOST_DEVICE uint32_t team_amaxes(uint32_t amaxes) {
#ifdef __CUDA_ARCH__
#pragma unroll
  for (int distance = 1; distance < kRunsPerTile; distance *= 2)
    amaxes = larger_magnitudes(amaxes, __shfl_xor_sync(kAllLanes, amaxes, distance));
#endif
  return amaxes;
}

TURNOUT_HOST_DEVICE float team_sum(float term) {
#ifdef __CUDA_ARCH__
#pragma unroll
  for (int distance = 1; distance < kRunsPerTile; distance *= 2)
    term += __shfl_xor_sync(kAllLanes, term, distance);
#endif
  return term;
}

// Of the threads that have the same place in each of a warp's teams.
TURNOUT_HOST_DEVICE float sum_over_teams(float term) {
#ifdef __CUDA_ARCH__
#pragma unroll
  for (int distance = kRunsPerTile; distance < kWarpSize; distance *= 2)
    term += __shfl_xor_sync(kAllLanes, term, distance);
#endif
  return term;
}

TURNOUT_HOST_DEVICE bool in_own_team(bool condition) {
#ifdef __CUDA_ARCH__
  return static_cast<uint8_t>(__ballot_sync(kAllLanes, condition) >> (lane_index() & -kRunsPerTile)) != 0;
#else
  return condition;
#endif
}

TURNOUT_HOST_DEVICE bool in_any_team(bool condition) {
#ifdef __CUDA_ARCH__
  return __any_sync(kAllLanes, condition);
#else
  return condition;
#endif
}

inline constexpr uint32_t kInfiniteAmax = 0x7F80;

struct PowerScale {
  float multiplier;
  float stored;  // NaN if the block is not finite, so that loss scaling sees it
};

// The largest multiplier that takes `amax` to at most 1.75 * 2^top.
TURNOUT_HOST_DEVICE PowerScale power_scale(uint32_t amax, int top) {
  const int exponent = clamp(static_cast<int>((amax + 0x1F) >> 7) - top, 1, 253);
  return {bit_cast<float>((254 - exponent) << 23),
          amax >= kInfiniteAmax || exponent == 253 ? NAN : bit_cast<float>(exponent << 23)};
}

TURNOUT_HOST_DEVICE PowerScale fp8_power_scale(uint32_t amax, DType codes) {
  return power_scale(amax, codes == DType::kFloat8E5M2 ? 15 : 8);
}

// Calls `body.operator()<Fp8>()`.
template <typename Body>
TURNOUT_HOST_DEVICE void dispatch_fp8(DType codes, Body&& body) {
  if (codes == DType::kFloat8E5M2) return body.template operator()<E5M2>();
  body.template operator()<E4M3>();
}

TURNOUT_HOST_DEVICE Words<16> encode_pairs(const Pairs& run, float multiplier, DType type) {
  Words<16> codes;
  dispatch_fp8(type, [&]<typename Fp8>() {
    const auto encode = [&](uint32_t pair) {
      const uint32_t scaled = pair_product(pair, twice(multiplier));
      return encode_fp8_pair<Fp8>(low_of(scaled), high_of(scaled));
    };
    TURNOUT_UNROLL
    for (int64_t i = 0; i < 4; ++i)
      codes.words[i] = lows_of(encode(run.words[2 * i]), encode(run.words[2 * i + 1]));
  });
  return codes;
}

// The bytes of a matrix whose rows are contiguous.
TURNOUT_HOST_DEVICE uint8_t* code_at(const Matrix& codes, int row, int column) {
  return static_cast<uint8_t*>(codes.data) + (int64_t{row} * static_cast<int32_t>(codes.row_stride) + column);
}

// Where no other place is given, the scales of packed rows of codes follow them, as [blocks, rows].
TURNOUT_HOST_DEVICE float* scale_behind(const Matrix& codes, int row, int block) {
  const auto rows = static_cast<int32_t>(codes.rows);
  return reinterpret_cast<float*>(code_at(codes, rows, 0)) + (int64_t{block} * rows + row);
}

inline Matrix scales_behind(const Matrix& codes) {
  return {scale_behind(codes, 0, 0), codes.rows, ceil_div<int64_t>(codes.cols, kTileSide), 1, codes.rows};
}

// A thread's share of a block.
struct BlockShare {
  int row;
  int block;
  int first_run;  // in the block
  int width;      // of the row, a multiple of a run; 0 if the row does not exist

  TURNOUT_HOST_DEVICE int run(int index) const { return first_run + index; }
  TURNOUT_HOST_DEVICE int column(int index) const { return block * kTileSide + run(index) * kRunLength; }
  TURNOUT_HOST_DEVICE bool has(int index) const { return column(index) < width; }
};

// The blocks of a matrix, as items for core/each.h.
struct BlockItems {
  int32_t rows;
  int32_t width;
  const int32_t* begin = nullptr;  // optional, both or neither: only the rows [*begin, *end) exist
  const int32_t* end = nullptr;

  int64_t count(const Queue& queue) const {
    const int64_t teams = int64_t{rows} * pieces(width, kTileSide);
    return queue.on_gpu ? round_up<int64_t>(teams * kRunsPerTile, kWarpSize) : teams;
  }

  // Calls body(share), unless the whole warp has nothing to do.
  template <typename Body>
  TURNOUT_HOST_DEVICE void with_share(uint64_t item, Body&& body) const {
    constexpr int kThreads = kRunsPerTile / kRunsPerThread;
    const uint32_t blocks = pieces(width, kTileSide);
    const uint64_t team = item / kThreads;
    const int64_t row =
        team <= UINT32_MAX ? static_cast<uint32_t>(team) / blocks : static_cast<int64_t>(team / blocks);
    const bool exists = begin != nullptr ? row >= *begin && row < *end : row < rows;
    if (!in_any_team(exists)) return;
    body(BlockShare{static_cast<int>(row), static_cast<int>(team - row * blocks),
                    static_cast<int>(item % kThreads), exists ? width : 0});
  }
};

// Consecutive values of a bfloat16 matrix, from a multiple of 8 on.
template <typename Values>
TURNOUT_HOST_DEVICE Values load_pairs(const Matrix& x, bool aligned, int64_t row, int64_t column) {
  if (aligned)
    return load_aligned<Values>(static_cast<const uint16_t*>(x.data) + row * x.row_stride + column);
  Values values;
  const uint16_t* from = x.at<uint16_t>(row, column);
  TURNOUT_UNROLL
  for (uint32_t& pair : values.words) {
    pair = from[0] | uint32_t{from[x.col_stride]} << 16;
    from += 2 * x.col_stride;
  }
  return values;
}

}  // namespace turnout::quant
