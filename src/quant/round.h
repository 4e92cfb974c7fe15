// What a QuantizeJob that rounds() writes for a run: the values of its codes, times their 8-bit scale.
#pragma once

#include <cmath>
#include <cstdint>

#include "quant/blocks.h"
#include "quant/decoder.h"
#include "quant/encoder.h"
#include "quant/squares.h"

namespace turnout::quant {

// The value's sign and power of two, and at least 1.
TURNOUT_HOST_DEVICE float signed_power(float value) {
  auto power = bit_cast<float>(bit_cast<uint32_t>(value) & ~kMantissaBits);
#if __CUDA_ARCH__ >= 860
  asm("max.xorsign.abs.f32 %0, %0, 1.0;" : "+f"(power));
  return power;
#else
  return copysignf(fmaxf(fabsf(power), 1), power);
#endif
}

// The value of the code that encode_e2m1_word gives, but for saturating, in a third of the instructions that
// going by the code takes. Adding a large multiple of the value's power of two rounds it to a step, or with
// kStochastic to 1/256 of one.
template <bool kStochastic>
TURNOUT_HOST_DEVICE float round_to_e2m1(float value, const Words<16>& random, int index) {
  constexpr float kRounder = kStochastic ? 0x1p14F : 0x1p22F;
  const float power = signed_power(value);
  auto biased = bit_cast<uint32_t>(value + power * kRounder);
#ifdef __CUDA_ARCH__
  if (kStochastic) biased = __dp4a(random.words[index / 4], 1U << (index % 4 * 8), biased) & ~0xFFU;
#else
  if (kStochastic) biased = (biased + random.byte(index)) & ~0xFFU;
#endif
  return bit_cast<float>(biased) - power * kRounder;
}

// NaN, which an infinite value has become, saturates too.
TURNOUT_HOST_DEVICE uint32_t saturated_e2m1_pair(float low, float high) {
#if __CUDA_ARCH__ >= 860
  uint32_t pair = round_pair<BFloat16>(low, high);
  asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(twice(kMaxE2M1)));
  return pair;
#else
  const auto saturated = [](float value) { return copysignf(fminf(fabsf(value), kMaxE2M1), value); };
  return round_pair<BFloat16>(saturated(low), saturated(high));
#endif
}

// For MXFP8 and NVFP4.
template <Family kFamily>
TURNOUT_HOST_DEVICE Pairs rounded_run(const QuantizeJob& job, const Encoder<kFamily>& encoder,
                                      const Run& from, BlockScale scale, int line, int run) {
  Pairs to;
  if constexpr (kFamily == Family::kNvFp4) {
    const uint32_t factors = twice(decode_fp8<E4M3>(scale.stored));
    const auto round = [&]<bool kStochastic>(const Words<16>& random) {
      const auto value = [&](int i) {
        return round_to_e2m1<kStochastic>(rounded_product(from.values[i], scale.multiplier), random, i);
      };
      TURNOUT_UNROLL
      for (int i = 0; i < kRunLength; i += 2)
        to.words[i / 2] = pair_product(saturated_e2m1_pair(value(i), value(i + 1)), factors);
    };
    job.rounding.stochastic ? round.template operator()<true>(encoder.random_bytes(line, run))
                            : round.template operator()<false>({});
  } else {
    Run values;
    if (job.out.format.e5m2) {
      decode_codes<Family::kMxFp8, E5M2>(encode_fp8_run<E5M2>(from, scale.multiplier), values.values);
    } else {
      decode_codes<Family::kMxFp8, E4M3>(encode_fp8_run<E4M3>(from, scale.multiplier), values.values);
    }
    const auto value = [&](int i) { return rounded_product(values.values[i], decode_e8m0(scale.stored)); };
    TURNOUT_UNROLL
    for (int i = 0; i < kRunLength; i += 2) to.words[i / 2] = round_pair<BFloat16>(value(i), value(i + 1));
  }
  return to;
}

}  // namespace turnout::quant
