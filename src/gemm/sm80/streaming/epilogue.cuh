// A warp finishes its strip straight from the accumulators. problem.h has the formulas.
#pragma once

#include "gemm/sm80/backend.h"
#include "gemm/sm80/streaming/multiplier.cuh"
#include "gemm/sm80/streaming/weight_loader.cuh"

namespace turnout::gemm::packed::streaming {

// For the lane's channel, and its two values of p in a row. T is the type of the rows.
template <typename T>
__device__ __forceinline__ void finish_row(const Params& params, int first_output, int row, float2 p) {
  const Line lines[2] = {line_of(params, first_output, 0, lane_index() / 4),
                         line_of(params, first_output, 1, lane_index() / 4)};
  const Activation& activation = params.epilogue.activation;
  const float rounded[2] = {round_to<T>(p.x), round_to<T>(p.y)};
  float results[2] = {p.x, p.y};
  if (params.epilogue.finish == Finish::kActivate) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (params.epilogue.preactivation && lines[half].exists)
        *params.epilogue.preactivation.at<T>(row, lines[half].column) = from_float<T>(rounded[half]);
    }
    dispatch_curve(activation.curve, [&]<Curve kCurve>() {
      results[0] = activate<kCurve>(activation, rounded[0], rounded[1]).value;
      if (!activation.gated) results[1] = activate<kCurve>(activation, rounded[1], 0).value;
    });
  } else if (params.x.slots.weights) {
    const float weight = params.x.slots.weight(row);
#pragma unroll
    for (int half = 0; half < 2; ++half) results[half] = fmaf(weight, rounded[half], 0.0F);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half < params.channel_outputs && lines[half].exists)
      params.out.store_float(row, lines[half].output, results[half]);
  }
}

// One token's result: each slot's p is rounded and added in turn, as dispatch::GatherReduce does. A dropped
// slot leaves terms that add nothing.
struct SlotSums {
  float weights[sm80::kMostTokenSlots];
  float2 terms[sm80::kMostTokenSlots][8];

  __device__ __forceinline__ void begin(const Params& params, const Work& work) {
    if (lane_index() == 0)
      weights[warp_index()] = work.group < 0 ? -0.0F : params.token.weights.load_float(0, warp_index());
  }

  template <typename T>
  __device__ __forceinline__ void add(const Params& params, const Work& work, int first_output, float2 p) {
    __syncthreads();  // the last tile's terms have been read
    if (lane_index() % 4 == 0)
      terms[warp_index()][lane_index() / 4] =
          work.group < 0 ? float2{} : float2{round_to<T>(p.x), round_to<T>(p.y)};
    __syncthreads();
    const int output = first_output + threadIdx.x;
    if (threadIdx.x >= kStripLines || output >= params.out.cols) return;
    float sum = 0;
#pragma unroll 4
    for (int slot = 0; slot < work.rows; ++slot)
      sum = fmaf(weights[slot], reinterpret_cast<const float*>(terms[slot])[threadIdx.x], sum);
    *params.out.at<T>(0, output) = from_float<T>(sum);
  }
};

__device__ __forceinline__ SlotSums& slot_sums() {
  __shared__ SlotSums sums;
  return sums;
}

// A short sum pays for this after every step, so plain stores have all worked out beforehand.
template <typename Format>
class StripFinisher {
 public:
  __device__ __forceinline__ StripFinisher(const Params& params, const Work& work)
      : params_(params),
        work_(work),
        first_output_(work.first_output),
        columns_(opaque(offsetof(StripMemory, columns) + 16 * channel())),
        rows_left_(opaque(work.rows - first_row())),
        outputs_left_(opaque(static_cast<int>(params.out.cols) - work.first_output - 2 * channel())),
        out_(params.out.at<T>(work.first_row + first_row(), work.first_output + 2 * channel())) {
    const Matrix& bias = params.epilogue.bias;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int skew =
          skew_of(bias_at(bias, work.group, line_of(params, first_output_, half, channel()).column));
      selectors_[half] = opaque(bias.dtype == DType::kFloat32 ? 0x3210 : (skew == 0 ? 0x1044 : 0x3244));
    }
  }

  // `strip` is the last step's.
  __device__ __forceinline__ void finish(uint32_t strip, const Multiplier<Format>& multiplier,
                                         Accumulators& p) {
    const uint4 stored = ptx::ld_shared_v4(strip + columns_);
    Column columns[2] = {{0, multiplier.factor(0, __uint_as_float(stored.z)), bias_of(stored.x, 0)},
                         {0, multiplier.factor(1, __uint_as_float(stored.w)), bias_of(stored.y, 1)}};
    if (params_.stores_pairs) return store_pairs(columns, p);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      columns[half].index = line_of(params_, first_output_, half, channel()).column;
    finish_columns<Format>(p, columns, params_.adapter, {work_.group, work_.first_row, work_.rows});
    if (params_.source == Source::kSlots) {
      slot_sums().add<T>(params_, work_, first_output_, {p[0], p[2]});
    } else {
      // The accumulators move down, so that the loop need not be unrolled.
#pragma unroll 1
      for (int row = 0; row < rows_left_; row += row % 2 == 0 ? 1 : 7) {
        finish_row<T>(params_, first_output_, work_.first_row + first_row() + row,
                      row % 2 == 0 ? float2{p[0], p[2]} : float2{p[1], p[3]});
#pragma unroll
        for (int i = 0; i + 4 < kTileRows / 2 && row % 2 == 1; ++i) p[i] = p[i + 4];
      }
      __syncwarp();
    }
    first_output_ += params_.tile_outputs;
  }

 private:
  using T = Format::Value;

  __device__ __forceinline__ static int channel() { return lane_index() / 4; }
  __device__ __forceinline__ static int first_row() { return lane_index() % 4 * 2; }

  __device__ __forceinline__ float bias_of(uint32_t word, int half) const {
    const uint32_t bits = __byte_perm(word, 0, selectors_[half]);
    return params_.epilogue.bias.dtype == DType::kFloat16 ? cuda::unpack_pair<Float16>(bits).y
                                                          : __uint_as_float(bits);
  }

  __device__ __forceinline__ void store_pairs(const Column (&columns)[2], const Accumulators& p) {
    const int rows = outputs_left_ > 0 ? rows_left_ : 0;
#pragma unroll
    for (int eight = 0; eight < kTileRows / 8; ++eight) {
      if (eight > 0 && work_.rows <= 8 * eight) break;
      float values[4] = {p[4 * eight], p[4 * eight + 1], p[4 * eight + 2], p[4 * eight + 3]};
      finish_columns<Format>(values, columns, {}, {});
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = 8 * eight + i;
        if (row < rows)
          *reinterpret_cast<uint32_t*>(out_ + row * params_.out.row_stride) =
              cuda::pack_pair<T>(values[i], values[i + 2]);
      }
    }
    out_ += params_.tile_outputs;
    outputs_left_ -= params_.tile_outputs;
  }

  const Params& params_;
  const Work& work_;
  int first_output_;
  const uint32_t columns_;  // where in a strip the lane's lie
  const int rows_left_;     // from the lane's first on
  int outputs_left_;
  T* out_;
  uint32_t selectors_[2];  // which bring a bias's bytes to the top of its word
};

}  // namespace turnout::gemm::packed::streaming
