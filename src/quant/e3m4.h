// The 8-bit floats in which the fused FP8 layer keeps its pre-activations: a sign, 3 bits of exponent and 4
// of mantissa, with a scale for each block. No tensor core reads them, so they can spend a bit of E4M3's
// range on precision, which leaves a quarter of its squared error in the gradients.
//
// A *peaked* block, in which a few values dwarf the others, needs that range. It has 4 bits of exponent and 3
// of mantissa, and its scale is stored with a minus sign.
//
// A code is the sign and bits 6 to 12 of a float16 below 2^-7, or in a peaked block bits 7 to 13 of one
// below 2. The four of a word lie in the order 0, 2, 1, 3.
#pragma once

#include "quant/blocks.h"
#include "quant/squares.h"

namespace turnout::quant {

// By the amaxes of a run's even and odd values. Where eight values are all this much smaller than the block's
// amax, the two types lose as much. Zeros lose nothing.
TURNOUT_HOST_DEVICE bool shows_peak(uint32_t halves, uint32_t amax) {
  constexpr uint32_t kFactor = 13 << 6;  // about 96, as a difference of bits
  return min_of((halves & 0xFFFFU) - 1, (halves >> 16) - 1) < max_of(amax, kFactor) - kFactor;
}

// Ties round away from zero. Under a power of two, every eighth bfloat16 value would be one.
TURNOUT_HOST_DEVICE PowerScale e3m4_scale(uint32_t amax, bool peaked) {
  constexpr float kStretch = 1.1F;  // 1.75 of these stay below 31 / 16, and so in their binade
  const PowerScale scale = power_scale(amax, peaked ? 0 : -8);
  return {scale.multiplier * kStretch, scale.stored * ((peaked ? -1.0F : 1.0F) / kStretch)};
}

TURNOUT_HOST_DEVICE Words<16> encode_e3m4(const Pairs& run, float multiplier, bool peaked) {
  const uint32_t factor = peaked ? 2 : 4;
  const auto in_high_bytes = [&](uint32_t pair) {
    const uint32_t halves = round_pair<Float16>(low_of(pair) * multiplier, high_of(pair) * multiplier);
    return (halves * factor + 0x00800080U) | (halves & 0x80008000U);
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
  const uint32_t halves = (bytes & 0x7F007F00U) >> (scale < 0 ? 1 : 2) | (bytes & 0x80008000U);
  values[0] = to_float(Float16{static_cast<uint16_t>(halves)}) * fabsf(scale);
  values[1] = to_float(Float16{static_cast<uint16_t>(halves >> 16)}) * fabsf(scale);
}

}  // namespace turnout::quant
