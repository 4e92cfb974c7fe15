// The epilogues, for an octet of output columns in one row.
#pragma once

#include <cstdint>

#include "cuda/warp.h"
#include "gemm/operands.h"
#include "gemm/sm80/octets.cuh"

namespace turnout::gemm::sm80 {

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

// Of values that are rounded to T already.
template <typename T>
__device__ __forceinline__ void weigh_octet(const Problem& product, int64_t row, int64_t col, float weight,
                                            Floats values) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) values[i] = fmaf(weight, values[i], 0.0F);
  store_octet<T>(product.out.matrix(), row, col, octet_count(col, product.output_width()), values);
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
  dispatch_activation(activation, [&]<Curve kCurve, bool kPlain>() {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) out[i] = activate<kCurve, kPlain>(activation, h[0][i], h[1][i]).value;
  });
  store_octet<T>(product.out.matrix(), row, col, octet_count(col, product.out.matrix().cols), out);
}

// `grad` is the rounded G of the outputs from `col` on, and `saved` their pre-activations. Returns their part
// of the dot product.
template <typename T>
__device__ __forceinline__ float differentiate_octet(const Problem& product, int64_t row, int64_t col,
                                                     float weight, const Floats& grad,
                                                     const Octet<T> (&saved)[2]) {
  const int64_t width = product.output_width();
  const int count = octet_count(col, width);
  const PairedOctets pairs(product.epilogue.activation, col, width);
  Floats h[2] = {saved[0].floats(), saved[1].floats()};
  pairs.reorder<false>(h);
  Floats out;
  float dot = 0.0F;
  dispatch_activation(product.epilogue.activation, [&]<Curve kCurve, bool kPlain>() {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const Activated result = activate<kCurve, kPlain>(product.epilogue.activation, h[0][i], h[1][i]);
      h[0][i] = weight * grad[i] * result.by_gate;
      h[1][i] = weight * grad[i] * result.by_up;
      out[i] = weight * result.value;
      if (i < count) dot += grad[i] * result.value;
    }
  });
  pairs.reorder<true>(h);
  pairs.store<T>(product.epilogue.grad_preactivation, row, h);
  if (product.out.matrix()) store_octet<T>(product.out.matrix(), row, col, count, out);
  return dot;
}

// Sums the parts over the half of a warp that has a run of kDotColumns. All `lanes` call this together.
__device__ __forceinline__ void store_dot(const Problem& product, int64_t row, int64_t col, float part,
                                          bool exists, uint32_t lanes) {
  if (product.epilogue.dots == nullptr) return;
#pragma unroll
  for (int distance = kDotColumns / kOctet / 2; distance > 0; distance /= 2)
    part += __shfl_xor_sync(lanes, part, distance);
  if (exists && col % kDotColumns == 0)
    product.epilogue.dots[row * ceil_div<int64_t>(product.output_width(), kDotColumns) + col / kDotColumns] =
        part;
}

}  // namespace turnout::gemm::sm80
