// A warp's weights in an fprop, where a column of p is a line. Lane 4g + q dequantizes piece q of lines g,
// g + 8, g + 16 and g + 24, as the kernels for few rows do. consumer.cuh says when each member is called.
#pragma once

#include "gemm/sm90/large_packed/consumer.cuh"

namespace turnout::gemm::sm90::large_packed {

template <typename Codec>
class FpropWeights {
 public:
  using Format = Codec;

  __device__ __forceinline__ FpropWeights(const Launch& launch, int warp)
      : launch_(launch),
        warp_(warp),
        weight_(launch.scales[launch.product.paired_gates ? warp / 2 % 2 : 0]),
        piece_(warp * kWarpSize * packed::kQuadBytes + lane_index() * packed::kPieceBytes) {}

  __device__ __forceinline__ static int column_of(int i) { return lane_index() / 4 + 8 * i; }

  __device__ __forceinline__ void begin(const Tile& tile, const WarpColumns& columns,
                                        packed::StoredColumn<Format>& stored) {
    const int first_line = launch_.first_lines[columns.part] + columns.first;
    stored.load_global(weight_, tile.group, first_line + lane_index(), lane_index() < columns.count);
    const int line = min(columns.first + column_of(0), launch_.lines - 1);
    scales_ = {weight_, tile.group, launch_.first_lines[columns.part] + line,
               warp_ * kWarpSize + column_of(0)};
#pragma unroll
    for (packed::Mantissa& mantissa : mantissas_) mantissa = {};
  }

  template <int kCount>
  __device__ __forceinline__ void multiply(int /*part*/, int step, const Stages& stages,
                                           float (&accumulators)[2][kCount], auto&& once_started) {
    const uint64_t rows = ptx::matrix_descriptor(stages.rows(), 0);
    stages.wait_until_full();
    packed::StoredScales all_scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      all_scales[i] = scales_.read(launch_.scales[0], stages.scales(), step, 0, 8 * i);
    if constexpr (Format::kHasMantissas) {
      if (step % 2 == 0) rescale(accumulators, all_scales);
    }
#pragma unroll
    for (int fragment = 0; fragment < 2; ++fragment) {
      const uint4 pieces[2] = {read(stages, 2 * fragment), read(stages, 2 * fragment + 1)};
      const packed::StoredScales scales[2] = {all_scales[2 * fragment], all_scales[2 * fragment + 1]};
      const bool unusual =
          Format::kMayBeUnusual && __any_sync(kAllLanes, Format::is_unusual(scales[0], format()) ||
                                                             Format::is_unusual(scales[1], format()));
#pragma unroll
      for (int octet = 0; octet < Format::kOctets; ++octet) {
        uint32_t pairs[2][4];
#pragma unroll
        for (int i = 0; i < 2; ++i) Format::dequantize(pieces[i], octet, scales[i], format(), pairs[i]);
        if (unusual) {
#pragma unroll
          for (int i = 0; i < 2; ++i) Format::mend(pieces[i], octet, scales[i], format(), pairs[i]);
        }
        auto& [low, high] = pairs;
        ptx::pin(low);
        ptx::pin(high);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 4; i += 2)
          ptx::wgmma_from_registers<T>(accumulators[fragment], {low[i], high[i], low[i + 1], high[i + 1]},
                                       rows_at(rows, 2 * octet + i / 2));
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (octet == 0 && fragment == 0) once_started();
      }
    }
  }

  __device__ __forceinline__ void factors(const packed::StoredColumn<Format>& stored, float (&to)[4]) const {
    const float factor = stored.factor(weight_);
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = __shfl_sync(kAllLanes, factor, column_of(i)) * mantissas_[i].value();
  }

  template <int kCount>
  __device__ __forceinline__ static void stage(const float (&p)[2][kCount], uint32_t address) {
    address += lane_index() % 8 * kStagingRowBytes + lane_index() / 8 * 16;
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) {
      const auto rows_of = [&](int i) {
        return cuda::pack_pair<T>(p[i / 2][4 * j + i % 2 * 2], p[i / 2][4 * j + i % 2 * 2 + 1]);
      };
      ptx::stmatrix_x4<true>(address + 8 * j * kStagingRowBytes, rows_of(0), rows_of(1), rows_of(2),
                             rows_of(3));
    }
  }

 private:
  using T = Format::Value;

  __device__ __forceinline__ const quant::Format& format() const { return launch_.format(); }

  __device__ __forceinline__ uint4 read(const Stages& stages, int i) const {
    return ptx::ld_shared_v4(stages.codes() + piece_ + 8 * i * packed::kQuadBytes);
  }

  template <int kCount>
  __device__ __forceinline__ void rescale(float (&accumulators)[2][kCount],
                                          const packed::StoredScales (&scales)[4]) {
    float ratios[4];
    bool changes = false;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ratios[i] = mantissas_[i].move_to(scales[i].scale);
      changes |= ratios[i] != 1;
    }
    if (__any_sync(kAllLanes, changes)) scale_accumulators(accumulators, ratios);
  }

  const Launch& launch_;
  const int warp_;
  const packed::WeightScales& weight_;
  const uint32_t piece_;  // where in a stage the lane's first lies
  packed::ScaleReader<Format, StepScales, Format::kQuadElements> scales_;
  packed::Mantissa mantissas_[4];
};

}  // namespace turnout::gemm::sm90::large_packed
