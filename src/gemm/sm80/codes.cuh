// Products of FP8 fragments: on the FP8 tensor cores from sm_89 on, and before that in float16, which holds
// every code exactly.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/narrow_floats.h"
#include "gemm/sm80/fragments.cuh"

namespace turnout::gemm::sm80 {

// Of the codes in bytes 1 and 3.
template <typename Fp8>
__device__ __forceinline__ uint32_t odd_codes_as_halves(uint32_t codes) {
  if constexpr (std::is_same_v<Fp8, E5M2>) return codes & 0xFF00FF00U;
  const uint32_t magnitudes = codes >> 1 & 0x3F803F80U;
  // Only the code of NaN carries into the exponent's highest bit.
  const uint32_t nans = (magnitudes + 0x00800080U) & 0x40004000U;
  const __half2 small = bit_cast<__half2_raw>(magnitudes | nans | (codes & 0x80008000U));
  return bit_cast<uint32_t>(static_cast<__half2_raw>(__hmul2(small, __float2half2_rn(0x1p8F))));
}

// The even depths of both operands, and then the odd ones.
template <typename Left, typename Right, typename Shape, typename Sums>
__device__ __forceinline__ void multiply_codes_as_halves(const Fragments<Shape>& codes, Sums& accumulators) {
#pragma unroll 1
  for (int shift = 8; shift >= 0; shift -= 8) {
    Fragments<Shape> halves = codes;
    for_each_register(halves.left, [&](uint32_t& bits) { bits = odd_codes_as_halves<Left>(bits << shift); });
    for_each_register(halves.right,
                      [&](uint32_t& bits) { bits = odd_codes_as_halves<Right>(bits << shift); });
    multiply_fragments<Float16>(halves, accumulators);
  }
}

template <typename Left, typename Right, typename Shape, typename Sums>
__device__ __forceinline__ void multiply_codes(const Fragments<Shape>& codes, Sums& accumulators) {
#if __CUDA_ARCH__ >= 890
  for_each_mma(
      codes, accumulators, [](auto&&... operands) { ptx::mma_m16n8k32<Left, Right>(operands...); },
      [](int /*slab*/) {});
#else
  multiply_codes_as_halves<Left, Right>(codes, accumulators);
#endif
}

template <typename Body>
__device__ __forceinline__ void dispatch_fp8(DType dtype, Body&& body) {
  if (dtype == DType::kFloat8E4M3) return body.template operator()<E4M3>();
  body.template operator()<E5M2>();
}

}  // namespace turnout::gemm::sm80
