// Applies factors and a bias to the accumulators, before they are rounded.
#pragma once

#include "gemm/sm90/staging.cuh"

namespace turnout::gemm::sm90 {

// Lane l looks after columns 8l to 8l + 7 of a tile's accumulators. What does not depend on the tile is
// worked out once: between short tiles, each instruction of a consumer delays the tensor cores.
class LaneColumns {
 public:
  __device__ __forceinline__ explicit LaneColumns(const Params& params) : params_(params) {
    const uint32_t n = 8 * lane_index();
    const int in_weight = params.paired_gates ? n / kHalfColumns * kBoxSide + n % kBoxSide : n;
    offset_ = in_weight + static_cast<int>(n / kBoxSide % 2) * params.gate_columns;
    limit_ = (params.paired_gates ? params.gate_columns : params.n) - in_weight;
  }

  __device__ __forceinline__ bool exist(const Strip& strip) const {
    return (strip.group >= 0) & (start(strip) < limit_);
  }
  // As a column of the product.
  __device__ __forceinline__ int first(const Strip& strip) const { return start(strip) + offset_; }

  __device__ __forceinline__ float load_factor(const Strip& strip) const {
    return exist(strip) ? *params_.b_scales.at(strip.group, first(strip), 0) : 1.0F;
  }

 private:
  __device__ __forceinline__ int start(const Strip& strip) const {
    return strip.column >> params_.paired_gates;
  }

  const Params& params_;
  int offset_;
  int limit_;
};

template <int kColumns>
__device__ __forceinline__ void apply_factors(Accumulators<kColumns>& accumulators, float lane_factor) {
#pragma unroll
  for (int j = 0; j < kColumns / 8; ++j) {
    const float factor = __shfl_sync(kAllLanes, lane_factor, j);
#pragma unroll
    for (int i = 0; i < 4; ++i) accumulators.values[4 * j + i] *= factor;
  }
}

// The bias of a tile's columns, eight to a lane. One of T's type in aligned rows is asked for when the tile
// begins, so that it has arrived by the end. Any other is loaded then.
template <typename T>
class TileBias {
 public:
  __device__ __forceinline__ TileBias(const Params& params, const LaneColumns& columns, const Strip& strip,
                                      bool wanted)
      : params_(params), columns_(columns), strip_(strip) {
    const int64_t index =
        int64_t{strip.group} * static_cast<int32_t>(params.bias.row_stride) + columns.first(strip);
    if (wanted & comes_early() & columns.exist(strip))
      early_ = *reinterpret_cast<const uint4*>(static_cast<const T*>(params.bias.data) + index);
  }

  // Vector 4j + q of the staging memory gets what lanes with l % 4 = q add to columns 16j to 16j + 15.
  __device__ __forceinline__ void stage(uint32_t staging) const {
    const int lane = lane_index();
    const uint32_t target = staging + lane / 2 * 64 + lane % 2 * 8;
    __syncwarp();
    if (comes_early()) {
      float values[8];
      cuda::unpack_vector<T>(early_, values);
#pragma unroll
      for (int q = 0; q < 4; ++q) ptx::st_shared_v2(target + 16 * q, {values[2 * q], values[2 * q + 1]});
    } else {
#pragma unroll 1
      for (int q = 0; q < 4; ++q) ptx::st_shared_v2(target + 16 * q, {load(2 * q), load(2 * q + 1)});
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ bool comes_early() const { return params_.bias_in_vectors; }

  __device__ __forceinline__ float load(int index) const {
    return columns_.exist(strip_) ? params_.bias.load_float(strip_.group, columns_.first(strip_) + index)
                                  : 0.0F;
  }

  const Params& params_;
  const LaneColumns& columns_;
  const Strip& strip_;
  uint4 early_{};
};

template <int kColumns>
__device__ __forceinline__ void add_staged_bias(Accumulators<kColumns>& accumulators, uint32_t staging) {
#pragma unroll
  for (int j = 0; j < kColumns / 16; ++j) {
    float bias[4];
    cuda::unpack_vector<float>(ptx::ld_shared_v4(staging + (4 * j + lane_index() % 4) * 16), bias);
#pragma unroll
    for (int i = 0; i < 8; ++i) accumulators.values[8 * j + i] += bias[i / 4 * 2 + i % 2];
  }
}

}  // namespace turnout::gemm::sm90
