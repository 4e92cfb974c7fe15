// Finishes a channel of a tile from its values of p. problem.h has the formulas.
#pragma once

#include "gemm/device/packed/tile.cuh"

namespace turnout::gemm::packed {

using RowAccumulators = float[kLines + 4];  // padded against bank conflicts

// A tile's part of a column of a matrix, if there is such a column. It ignores rows past the tile's.
template <typename T>
class Target {
 public:
  __device__ __forceinline__ Target(const Matrix& matrix, const Tile& tile, int column, bool exists)
      : first_(matrix.at<T>(tile.first_row, column)),
        stride_(matrix.row_stride),
        rows_(exists && matrix ? tile.rows : 0) {}

  __device__ __forceinline__ void store(uint32_t row, T value) const {
    if (row < rows_) first_[row * stride_] = value;
  }

 private:
  T* first_;
  int64_t stride_;
  uint32_t rows_;
};

// `for_each_row` calls its argument with
// each of this thread's rows of the tile, and their two values of p. T is the type of the rows.
template <typename T, typename ForEachRow>
__device__ __forceinline__ void finish_channels(const Params& params, const Tile& tile, int channel,
                                                ForEachRow&& for_each_row) {
  const Line lines[2] = {line_of(params, tile, 0, channel), line_of(params, tile, 1, channel)};
  const auto store_as = [&]<typename Out>() {
    const Target<Out> outs[2] = {{params.out, tile, lines[0].output, lines[0].exists},
                                 {params.out, tile, lines[1].output, lines[1].exists}};
    for_each_row([&](int row, float2 p) {
      outs[0].store(row, from_float<Out>(p.x));
      outs[1].store(row, from_float<Out>(p.y));
    });
  };
  if (params.epilogue.finish == Finish::kStore && !params.x.slots.weights) {
    if (params.out.dtype == DType::kBFloat16) return store_as.template operator()<BFloat16>();
    if (params.out.dtype == DType::kFloat16) return store_as.template operator()<Float16>();
    return store_as.template operator()<float>();
  }

  const Target<T> kept[2] = {{params.epilogue.preactivation, tile, lines[0].column, lines[0].exists},
                             {params.epilogue.preactivation, tile, lines[1].column, lines[1].exists}};
  const Target<T> outs[2] = {{params.out, tile, lines[0].output, lines[0].exists},
                             {params.out, tile, lines[1].output, lines[1].exists}};
  if (params.epilogue.finish == Finish::kStore) {
    return for_each_row([&](int row, float2 p) {
      const float weight = row < tile.rows ? params.x.slots.weight(tile.first_row + row) : 0.0F;
      outs[0].store(row, from_float<T>(fmaf(weight, round_to<T>(p.x), 0.0F)));
      outs[1].store(row, from_float<T>(fmaf(weight, round_to<T>(p.y), 0.0F)));
    });
  }
  const Activation activation = params.epilogue.activation;
  dispatch_curve(activation.curve, [&]<Curve kCurve>() {
    for_each_row([&](int row, float2 p) {
      const T first = from_float<T>(p.x);
      const T second = from_float<T>(p.y);
      kept[0].store(row, first);
      kept[1].store(row, second);
      outs[0].store(row,
                    from_float<T>(activate<kCurve>(activation, to_float(first), to_float(second)).value));
      if (!activation.gated)
        outs[1].store(row, from_float<T>(activate<kCurve>(activation, to_float(second), 0).value));
    });
  });
}

}  // namespace turnout::gemm::packed
