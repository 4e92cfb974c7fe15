// The 8-bit and 4-bit float types, with the same bits on host and device. Encoding rounds to nearest, ties to
// the even code, and saturates; a zero keeps its sign and NaN gives the largest positive code.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/floats.h"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace turnout {

struct E4M3 {
  static constexpr int kMantissaBits = 3;
  static constexpr int kBias = 7;
  static constexpr float kMax = 448;
};

struct E5M2 {
  static constexpr int kMantissaBits = 2;
  static constexpr int kBias = 15;
  static constexpr float kMax = 57344;
};

inline constexpr float kMaxE2M1 = 6;

// One rounded product, never fused into a later sum. A NaN comes out positive.
TURNOUT_HOST_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  const auto bits = bit_cast<uint32_t>(a * b);
  return bit_cast<float>((bits & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FFFFFFFU : bits);
#endif
}

// Of two values, in the low and the next byte.
template <typename Fp8>
TURNOUT_HOST_DEVICE uint32_t encode_fp8_pair(float low, float high);

template <typename Fp8>
TURNOUT_HOST_DEVICE uint32_t encode_fp8(float value) {
#if __CUDA_ARCH__ >= 890
  return encode_fp8_pair<Fp8>(value, 0.0F);
#else
  constexpr int kDropped = 23 - Fp8::kMantissaBits;
  // One ulp of this is the smallest subnormal, so adding it does the rounding.
  constexpr uint32_t kRounder = (127U + kDropped + 1 - Fp8::kBias) << 23;
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = min_of(bits & 0x7FFFFFFFU, bit_cast<uint32_t>(float{Fp8::kMax}));
  const uint32_t half_step = (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1U);
  const uint32_t normal = (magnitude - ((127U - Fp8::kBias) << 23) + half_step) >> kDropped;
  const uint32_t subnormal =
      bit_cast<uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(uint32_t{kRounder})) - kRounder;
  const uint32_t code = magnitude < ((128U - Fp8::kBias) << 23) ? subnormal : normal;
  return (bits & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FU : code | ((bits >> 24) & 0x80U);
#endif
}

template <typename Fp8>
TURNOUT_HOST_DEVICE uint32_t encode_fp8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE,
                                  std::is_same_v<Fp8, E4M3> ? __NV_E4M3 : __NV_E5M2);
#else
  return encode_fp8<Fp8>(low) | encode_fp8<Fp8>(high) << 8;
#endif
}

// Decoding goes through float16, whose subnormals line up with those of the narrow types.
template <typename Fp8>
TURNOUT_HOST_DEVICE float decode_fp8(uint32_t code) {
  if constexpr (std::is_same_v<Fp8, E5M2>) {
    return to_float(Float16{static_cast<uint16_t>(code << 8)});
  } else {
#if __CUDA_ARCH__ >= 890
    return to_float(Float16{__nv_cvt_fp8_to_halfraw(code, __NV_E4M3).x});
#else
    const uint32_t magnitude = (code & 0x7FU) == 0x7FU ? 0x7FFFU : (code & 0x7FU) << 7;
    return to_float(Float16{static_cast<uint16_t>(magnitude | (code & 0x80U) << 8)}) * 0x1p8F;
#endif
  }
}

// Of the two low bytes.
template <typename Fp8>
TURNOUT_HOST_DEVICE void decode_fp8_pair(uint32_t codes, float& low, float& high) {
#if __CUDA_ARCH__ >= 890
  const __half2_raw pair =
      __nv_cvt_fp8x2_to_halfraw2(codes, std::is_same_v<Fp8, E4M3> ? __NV_E4M3 : __NV_E5M2);
  low = to_float(Float16{pair.x});
  high = to_float(Float16{pair.y});
#else
  low = decode_fp8<Fp8>(codes & 0xFFU);
  high = decode_fp8<Fp8>((codes >> 8) & 0xFFU);
#endif
}

// Of nibbles `index` < 4 and `index` + 4, which already lie as far apart as the halves of a pair.
TURNOUT_HOST_DEVICE void decode_e2m1_pair(uint32_t codes, int index, float& low, float& high) {
  const uint32_t on_top = codes << (12 - 4 * index);
  const uint32_t pair = (on_top & 0x80008000U) | ((on_top >> 3) & 0x0E000E00U);
#ifdef __CUDA_ARCH__
  const float2 values = __half22float2(__hmul2(bit_cast<__half2_raw>(pair), __float2half2_rn(0x1p14F)));
  low = values.x;
  high = values.y;
#else
  low = to_float(Float16{static_cast<uint16_t>(pair)}) * 0x1p14F;
  high = to_float(Float16{static_cast<uint16_t>(pair >> 16)}) * 0x1p14F;
#endif
}

TURNOUT_HOST_DEVICE float decode_e8m0(uint32_t code) {
  return bit_cast<float>(code == 255 ? 0x7FFFFFFFU : max_of(code << 23, 0x400000U));
}

// No GPU before Blackwell converts to E2M1. But the code of a magnitude a, before rounding, is the concave
// min(2a, a + 2, a/2 + 4, 7), and adding a large power of two to each line rounds it in the same instruction.
// The result is the bits of that power of two, plus the code with kFractionBits bits after its point.
template <int kFractionBits>
TURNOUT_HOST_DEVICE uint32_t biased_e2m1_magnitude(float value) {
  constexpr auto kRounder = static_cast<float>(1 << (23 - kFractionBits));
  const float a = fabsf(value);
  const auto below_2 = bit_cast<uint32_t>(a * 2 + kRounder);
  const auto below_4 = bit_cast<uint32_t>(a + (kRounder + 2));
  const auto below_6 = bit_cast<uint32_t>(a * 0.5F + (kRounder + 4));
  return min_of(min_of(min_of(below_2, below_4), below_6), bit_cast<uint32_t>(kRounder + 7));
}

// The codes of values[0..7] * multiplier, the first in the lowest nibble. With kStochastic, byte i of
// `random` decides whether value i rounds away from zero.
template <bool kStochastic>
TURNOUT_HOST_DEVICE uint32_t encode_e2m1_word(const float* values, float multiplier, uint64_t random = 0) {
  constexpr int kFractionBits = kStochastic ? 8 : 0;
  constexpr uint32_t kBias = ((127U + 23 - kFractionBits) << 23) >> kFractionBits;
  uint32_t magnitudes = 0;
  uint32_t signs = 0;
  TURNOUT_UNROLL
  for (int i = 7; i >= 0; --i) {
    const float value = rounded_product(values[i], multiplier);
    const auto noise = static_cast<uint32_t>(kStochastic ? (random >> (8 * i)) & 0xFFU : 0);
    magnitudes = magnitudes * 16 + ((biased_e2m1_magnitude<kFractionBits>(value) + noise) >> kFractionBits);
    signs = signs << 4 | bit_cast<uint32_t>(value) >> 28;
  }
  return (magnitudes - kBias * 0x11111111U) | (signs & 0x88888888U);
}

}  // namespace turnout
