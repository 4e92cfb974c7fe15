// What QuantizeJob::rounded gets for a run: the values of its codes, times their 8-bit scale.
#pragma once

#include <cmath>
#include <cstdint>

#include "quant/decoder.h"
#include "quant/encoder.h"

namespace turnout::quant {

// The value of the code that encode_e2m1_word gives, in half the instructions that going by the code takes.
// Adding a large multiple of the value's power of two rounds it to a step, or with kStochastic to 1/256 of
// one.
template <bool kStochastic>
TURNOUT_HOST_DEVICE float round_to_e2m1(float value, [[maybe_unused]] uint32_t random_byte) {
  constexpr float kRounder = kStochastic ? 0x1p14F : 0x1p22F;
  const float magnitude = fminf(fabsf(value), kMaxE2M1);
  const auto power = bit_cast<float>(bit_cast<uint32_t>(fmaxf(magnitude, 1)) & kExponentBits);
  float biased = magnitude + power * kRounder;
  if constexpr (kStochastic) biased = bit_cast<float>((bit_cast<uint32_t>(biased) + random_byte) & ~0xFFU);
  return copysignf(biased - power * kRounder, value);
}

// For MXFP8 and NVFP4.
template <Family kFamily>
TURNOUT_HOST_DEVICE Run rounded_run(const QuantizeJob& job, const Encoder<kFamily>& encoder, const Run& from,
                                    BlockScale scale, int line, int run) {
  Run to;
  const auto round = [&]<bool kStochastic>(const Words<16>& random) {
    TURNOUT_UNROLL
    for (int i = 0; i < kRunLength; ++i)
      to.values[i] =
          round_to_e2m1<kStochastic>(rounded_product(from.values[i], scale.multiplier), random.byte(i));
  };
  if constexpr (element_bits(kFamily) == 4) {
    job.rounding.stochastic ? round.template operator()<true>(encoder.random_bytes(line, run))
                            : round.template operator()<false>({});
  } else if (job.out.format.e5m2) {
    decode_codes<kFamily, E5M2>(encode_fp8_run<E5M2>(from, scale.multiplier), to.values);
  } else {
    decode_codes<kFamily, E4M3>(encode_fp8_run<E4M3>(from, scale.multiplier), to.values);
  }
  const float factor = kFamily == Family::kNvFp4 ? decode_fp8<E4M3>(scale.stored) : decode_e8m0(scale.stored);
  TURNOUT_UNROLL
  for (float& value : to.values) value = rounded_product(value, factor);
  return to;
}

}  // namespace turnout::quant
