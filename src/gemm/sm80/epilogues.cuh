// What becomes of a tile's accumulators. A thread has the same octet of output columns in each of its rows.
#pragma once

#include <cstdint>

#include "gemm/operands.h"
#include "gemm/sm80/work.cuh"

namespace turnout::gemm::sm80 {

// Output columns of a tile. Where gates and ups are not interleaved, each have one of the right operand's
// panels.
TURNOUT_HOST_DEVICE int tile_width(const Problem& product) {
  return product.multiplies_pairs() ? kPanelLines : kTileSide;
}

// The two octets of pre-activations that go with an octet of outputs.
class PairedOctets {
 public:
  __device__ __forceinline__ PairedOctets(const Activation& activation, int64_t col, int64_t width)
      : interleaved_(activation.gated && activation.interleaved) {
    const int count = octet_count(col, width);
    cols[0] = interleaved_ ? 2 * col : col;
    cols[1] = interleaved_ ? 2 * col + kOctet : width + col;
    counts[0] = interleaved_ ? min(2 * count, kOctet) : count;
    counts[1] = activation.gated ? 2 * count - counts[0] : 0;
  }

  // From the order of memory to gates in the first octet and ups in the second, or back.
  template <bool kToMemory>
  __device__ __forceinline__ void reorder(Floats (&octets)[2]) const {
    if (!interleaved_) return;
    const Floats old[2] = {octets[0], octets[1]};
#pragma unroll
    for (int i = 0; i < 2 * kOctet; ++i) {
      if constexpr (kToMemory) {
        octets[i / kOctet][i % kOctet] = old[i % 2][i / 2];
      } else {
        octets[i % 2][i / 2] = old[i / kOctet][i % kOctet];
      }
    }
  }

  template <typename T>
  __device__ __forceinline__ void load(const Matrix& matrix, int64_t row, Octet<T> (&octets)[2]) const {
    octets[0] = load_octet<T>(matrix, row, cols[0], counts[0]);
    octets[1] = load_octet<T>(matrix, row, cols[1], counts[1]);
  }

  template <typename T>
  __device__ __forceinline__ void store(const Matrix& matrix, int64_t row, const Floats (&octets)[2]) const {
    store_octet<T>(matrix, row, cols[0], counts[0], octets[0]);
    if (counts[1] > 0) store_octet<T>(matrix, row, cols[1], counts[1], octets[1]);
  }

  int64_t cols[2];
  int counts[2];

 private:
  bool interleaved_;
};

template <typename T>
__device__ __forceinline__ Floats rounded(Floats floats) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) floats[i] = round_to<T>(floats[i]);
  return floats;
}

__device__ __forceinline__ void apply_factors(const Problem& product, const RowTile& tile,
                                              WarpAccumulators& accumulators) {
  const int panel = WarpAccumulators::right_panel();
  int64_t first = tile.first_col + panel * kPanelLines;
  if (product.multiplies_pairs()) {
    first = product.epilogue.activation.interleaved ? first + tile.first_col
                                                    : tile.first_col + panel * product.out.matrix().cols;
  }
  accumulators.scale_columns([&](int col) { return column_factor(product, tile.group, first + col); });
}

__device__ __forceinline__ Floats load_bias(const Matrix& bias, int group, int64_t col, int count) {
  return bias ? load_floats(bias, group, col, count) : Floats{};
}

struct Destination {
  Matrix out;
  Matrix bias;  // optional [groups, columns]
  bool accumulate = false;
};

__device__ __forceinline__ void store_tile(const Destination& to, const RowTile& tile,
                                           const WarpAccumulators& accumulators) {
  const int own = column_in_tile(kTileSide);
  const int64_t col = tile.first_col + own;
  const int count = octet_count(col, to.out.cols);
  const Floats bias = load_bias(to.bias, tile.group, col, count);
  finish_tile(accumulators, tile.rows.count, kTileSide, [&](int row_in_tile, AccumulatorRow values) {
    const int64_t row = tile.rows.first + row_in_tile;
    Floats result = values.octet(own) + bias;
    if (to.accumulate) result = result + load_octet<float>(to.out, row, col, count).floats();
    store_floats(to.out, row, col, count, result);
  });
}

// Of values that are rounded to T already.
template <typename T>
__device__ __forceinline__ void weigh_octet(const Problem& product, int64_t row, int64_t col, Floats values) {
  const float weight = product.slots.weight(row);
#pragma unroll
  for (int i = 0; i < kOctet; ++i) values[i] = fmaf(weight, values[i], 0.0F);
  store_octet<T>(product.out.matrix(), row, col, octet_count(col, product.output_width()), values);
}

template <typename T>
__device__ __forceinline__ void weigh_tile(const Problem& product, const RowTile& tile,
                                           const WarpAccumulators& accumulators) {
  const int own = column_in_tile(kTileSide);
  const int64_t col = tile.first_col + own;
  const Floats bias =
      load_bias(product.epilogue.bias, tile.group, col, octet_count(col, product.output_width()));
  finish_tile(accumulators, tile.rows.count, kTileSide, [&](int row, AccumulatorRow values) {
    weigh_octet<T>(product, tile.rows.first + row, col, rounded<T>(values.octet(own) + bias));
  });
}

// `h` has the rounded pre-activations of the outputs from `col` on, in the order of memory.
template <typename T>
__device__ __forceinline__ void activate_octet(const Problem& product, int64_t row, int64_t col,
                                               Floats (&h)[2]) {
  const Activation& activation = product.epilogue.activation;
  const PairedOctets pairs(activation, col, product.out.matrix().cols);
  if (product.epilogue.preactivation) pairs.store<T>(product.epilogue.preactivation, row, h);
  pairs.reorder<false>(h);
  Floats out;
  dispatch_curve(activation.curve, [&]<Curve kCurve>() {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) out[i] = activate<kCurve>(activation, h[0][i], h[1][i]).value;
  });
  store_octet<T>(product.out.matrix(), row, col, octet_count(col, product.out.matrix().cols), out);
}

template <typename T>
__device__ __forceinline__ void activate_tile(const Problem& product, const RowTile& tile,
                                              const WarpAccumulators& accumulators) {
  const Activation& activation = product.epilogue.activation;
  const int width = tile_width(product);
  const int own = column_in_tile(width);
  const int64_t col = tile.first_col + own;
  const PairedOctets pairs(activation, col, product.out.matrix().cols);
  const PairedOctets in_tile(activation, own, width);
  const Floats bias[2] = {load_bias(product.epilogue.bias, tile.group, pairs.cols[0], pairs.counts[0]),
                          load_bias(product.epilogue.bias, tile.group, pairs.cols[1], pairs.counts[1])};
  finish_tile(accumulators, tile.rows.count, width, [&](int row, AccumulatorRow values) {
    Floats h[2] = {rounded<T>(values.octet(in_tile.cols[0]) + bias[0])};
    if (activation.gated) h[1] = rounded<T>(values.octet(in_tile.cols[1]) + bias[1]);
    activate_octet<T>(product, tile.rows.first + row, col, h);
  });
}

// The sum over the half of a warp that shares a row.
__device__ __forceinline__ float sum_along_row(float value) {
  constexpr int kLanes = kTileSide / kOctet;
  const unsigned mask = 0xFFFFU << (TileTeam::lane() & kLanes);
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(mask, value, distance);
  return value;
}

// `grad` is the rounded G of the outputs from `col` on, and `saved` their pre-activations. The half of a warp
// that has a run of kDotColumns calls this together.
template <typename T>
__device__ __forceinline__ void differentiate_octet(const Problem& product, int64_t row, int64_t col,
                                                    float weight, const Floats& grad,
                                                    const Octet<T> (&saved)[2]) {
  const int64_t width = product.output_width();
  const int count = octet_count(col, width);
  const PairedOctets pairs(product.epilogue.activation, col, width);
  Floats h[2] = {saved[0].floats(), saved[1].floats()};
  pairs.reorder<false>(h);
  Floats out;
  float dot = 0.0F;
  dispatch_curve(product.epilogue.activation.curve, [&]<Curve kCurve>() {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const Activated result = activate<kCurve>(product.epilogue.activation, h[0][i], h[1][i]);
      h[0][i] = weight * grad[i] * result.by_gate;
      h[1][i] = weight * grad[i] * result.by_up;
      out[i] = weight * result.value;
      if (i < count) dot += grad[i] * result.value;
    }
  });
  pairs.reorder<true>(h);
  pairs.store<T>(product.epilogue.grad_preactivation, row, h);
  if (product.out.matrix()) store_octet<T>(product.out.matrix(), row, col, count, out);
  if (product.epilogue.dots == nullptr) return;
  dot = sum_along_row(dot);
  if (col % kDotColumns == 0)
    product.epilogue.dots[row * ceil_div<int64_t>(width, kDotColumns) + col / kDotColumns] = dot;
}

template <typename T>
__device__ __forceinline__ void differentiate_tile(const Problem& product, const RowTile& tile,
                                                   const WarpAccumulators& accumulators) {
  static_assert(kTileSide == kDotColumns);
  const int own = column_in_tile(kTileSide);
  const int64_t col = tile.first_col + own;
  const PairedOctets pairs(product.epilogue.activation, col, product.output_width());
  finish_tile(accumulators, tile.rows.count, kTileSide, [&](int row_in_tile, AccumulatorRow values) {
    const int64_t row = tile.rows.first + row_in_tile;
    Octet<T> saved[2];
    pairs.load(product.epilogue.preactivation, row, saved);
    differentiate_octet<T>(product, row, col, product.slots.weight(row), rounded<T>(values.octet(own)),
                           saved);
  });
}

}  // namespace turnout::gemm::sm80
