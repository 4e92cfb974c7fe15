// What turns the accumulators of a packed kernel into p: each column's factor, an adapter's term and the
// bias.
//
// A warp's accumulators are a transposed strip of p, as mma_m16n8k16 has them: value 4j + 2h + i of lane
// 4g + q is of row 8j + 2q + i, and of the lane's column h.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/warp.h"
#include "gemm/device/packed/scales.cuh"
#include "gemm/problem.h"

namespace turnout::gemm::packed {

struct Column {
  int index;  // in p
  float factor;
  float bias;
};

__device__ __forceinline__ const void* bias_at(const Matrix& bias, int group, int column) {
  const int64_t index = group * bias.row_stride + column * bias.col_stride;
  return static_cast<const char*>(bias.data) + (index << (bias.dtype == DType::kFloat32 ? 2 : 1));
}

// What is loaded for a column when its tile begins. Nothing waits for it until the tile ends.
template <typename Format>
class StoredColumn {
 public:
  __device__ __forceinline__ void load_bias(const Matrix& bias, int group, int column, bool exists) {
    const void* address = bias_at(bias, group, column);
    exists &= static_cast<bool>(bias);
    bias_ = bias.dtype != DType::kFloat32 ? ptx::ld_constant_if<uint16_t>(exists, address)
                                          : ptx::ld_constant_if<uint32_t>(exists, address);
  }
  __device__ __forceinline__ void load_global(const WeightScales& weight, int group, int line, bool exists) {
    if (kHasGlobal) global_ = ptx::ld_constant_if<uint32_t>(exists, weight.global_at(group, line), kOne);
  }

  __device__ __forceinline__ float bias(const Matrix& bias) const {
    if (bias.dtype == DType::kFloat16) return to_float(Float16{static_cast<uint16_t>(bias_)});
    return __uint_as_float(bias.dtype == DType::kBFloat16 ? bias_ << 16 : bias_);
  }
  __device__ __forceinline__ float factor(const WeightScales& weight) const {
    return kHasGlobal ? Format::kShortfall * weight.factor_of(__uint_as_float(global_)) : Format::kShortfall;
  }

 private:
  static constexpr bool kHasGlobal = Format::kFamily == Family::kNvFp4;
  static constexpr uint32_t kOne = 0x3F800000U;

  uint32_t bias_ = 0;
  uint32_t global_ = kOne;
};

struct TileRows {
  int group;
  int first;
  int count;  // at least one
};

template <int kCount>
__device__ __forceinline__ void scale_columns(float (&accumulators)[kCount], float first, float second) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) accumulators[i] *= i / 2 % 2 == 0 ? first : second;
}

// Adds to rows 8j to 8j + 7.
template <typename T, int kCount>
__device__ __forceinline__ void multiply_eight(float (&accumulators)[kCount], int j,
                                               const uint32_t (&weights)[4], uint2 rows) {
  float four[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) four[i] = accumulators[4 * j + i];
  ptx::mma_m16n8k16<T>(four, weights, rows.x, rows.y);
#pragma unroll
  for (int i = 0; i < 4; ++i) accumulators[4 * j + i] = four[i];
}

// Both fragments come straight from global memory, since the rank is small. A lane takes four consecutive
// terms of each 16.
template <typename T, int kCount>
__device__ __forceinline__ void add_adapter(float (&accumulators)[kCount], const Column (&columns)[2],
                                            const Segment& adapter, const TileRows& rows) {
  const Matrix& b = adapter.b.matrix();
  const Matrix& a = adapter.a.matrix();
#pragma unroll 1
  for (int first = 0; first < adapter.rank(); first += kRankStep) {
    const int term = first + lane_index() % 4 * 4;
    const uint16_t* weights = b.at<uint16_t>(term) + rows.group * adapter.b.data.stride;
    uint32_t fragment[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint16_t* pair = weights + i / 2 * 2 * b.row_stride + columns[i % 2].index;
      fragment[i] = __ldg(pair) | uint32_t{__ldg(pair + b.row_stride)} << 16;
    }
    const T* first_row = a.at<T>(rows.first + lane_index() / 4) + term;
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) {
      const uint2 low =
          ptx::ld_constant_v2_if(8 * j < rows.count - lane_index() / 4,
                                 ptx::mad_wide(16 * j, static_cast<uint32_t>(a.row_stride), first_row));
      multiply_eight<T>(accumulators, j, fragment, low);
    }
  }
}

// A column that p lacks has the index of one that it has.
template <typename Format, int kCount>
__device__ __forceinline__ void finish_columns(float (&accumulators)[kCount], const Column (&columns)[2],
                                               const Segment& adapter, const TileRows& rows) {
  float factors[2] = {columns[0].factor, columns[1].factor};
  const bool adapts = adapter && rows.group >= 0;
  if (adapts || Format::kHasMantissas) {
    scale_columns(accumulators, factors[0], factors[1]);
    factors[0] = factors[1] = 1;
  }
  if (adapts) add_adapter<typename Format::Value>(accumulators, columns, adapter, rows);
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    accumulators[i] = fmaf(accumulators[i], factors[i / 2 % 2], columns[i / 2 % 2].bias);
}

}  // namespace turnout::gemm::packed
