// The 8-bit floats in which the fused FP8 layer keeps its pre-activations: a sign, 3 bits of exponent and 4
// of mantissa, with a scale for each block. No tensor core reads them, so they can spend a bit of E4M3's
// range on precision, which leaves a quarter of its squared error in the gradients.
//
// A code is the sign and bits 6 to 12 of a float16 below 2^-7. The four of a word lie in the order 0, 2,
// 1, 3.
#pragma once

#include "quant/blocks.h"
#include "quant/squares.h"

namespace turnout::quant {

// Ties round away from zero. Under a power of two, every eighth bfloat16 value would be one.
TURNOUT_HOST_DEVICE PowerScale e3m4_scale(uint32_t amax) {
  constexpr float kStretch = 1.1F;  // 1.75 of these stay below the largest mantissa, 31 / 16
  const PowerScale scale = power_scale(amax, -8);
  return {scale.multiplier * kStretch, scale.stored * (1 / kStretch)};
}

TURNOUT_HOST_DEVICE Words<16> encode_e3m4(const Pairs& run, float multiplier) {
  const auto in_high_bytes = [&](uint32_t pair) {
    const uint32_t halves = round_pair<Float16>(low_of(pair) * multiplier, high_of(pair) * multiplier);
    return (halves * 4 + 0x00800080U) | (halves & 0x80008000U);
  };
  Words<16> codes;
  TURNOUT_UNROLL
  for (int64_t i = 0; i < 4; ++i) {
    const uint32_t first = in_high_bytes(run.words[2 * i]);
    const uint32_t second = in_high_bytes(run.words[2 * i + 1]);
    codes.words[i] = (first >> 8 & 0x00FF00FFU) | (second & 0xFF00FF00U);
  }
  return codes;
}

// Values 2 * `pair` and the next.
TURNOUT_HOST_DEVICE void decode_e3m4(const Words<16>& codes, int pair, float scale, float (&values)[2]) {
  const uint32_t bytes = codes.words[pair / 2] << (pair % 2 == 0 ? 8 : 0);
  const uint32_t halves = (bytes >> 2 & 0x1FC01FC0U) | (bytes & 0x80008000U);
  values[0] = to_float(Float16{static_cast<uint16_t>(halves)}) * scale;
  values[1] = to_float(Float16{static_cast<uint16_t>(halves >> 16)}) * scale;
}

}  // namespace turnout::quant
