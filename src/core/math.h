// Elementary functions for inner loops, good to a few float32 ulps: the special function unit on the device,
// and branch-free polynomials that the compiler can vectorize on the host. CUDA's own functions would add
// guards to these instructions, which flush subnormals to zero.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portability.h"

namespace turnout {

// Results below the smallest normal float may come out as zero.
TURNOUT_HOST_DEVICE float fast_exp(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504F));
  return x;
#else
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low mantissa bits
  const float bounded = clamp(x, -88.0F, 89.0F);
  const float shifted = bounded * 1.44269504F + kRounder;
  const float power = shifted - kRounder;
  const float r = (bounded - power * 0.693359375F) + power * 2.12194440e-4F;
  float series = 1.0F / 5040;
  series = series * r + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = (series * r + 1.0F) * r + 1.0F;
  // In two factors, so that 2^128 overflows only if the result does.
  const auto exponent = static_cast<int32_t>(bit_cast<uint32_t>(shifted) - bit_cast<uint32_t>(kRounder));
  const auto factor = [](int32_t e) { return bit_cast<float>(static_cast<uint32_t>(e + 127) << 23); };
  const float result = series * factor(exponent >> 1) * factor(exponent - (exponent >> 1));
  return x < -87.3F ? 0.0F : result;
#endif
}

TURNOUT_HOST_DEVICE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0F / x;
#endif
}

TURNOUT_HOST_DEVICE float fast_sqrt(float x) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::sqrt(x);
#endif
}

TURNOUT_HOST_DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1.0F + fast_exp(-x)); }

// NaN passes through both.
TURNOUT_HOST_DEVICE float at_most(float x, float limit) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return min_of(x, limit);
#endif
}

TURNOUT_HOST_DEVICE float at_least(float x, float limit) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return max_of(x, limit);
#endif
}

// The standard normal distribution function, to within 3e-7.
TURNOUT_HOST_DEVICE float fast_normal_cdf(float x) {
#ifdef __CUDA_ARCH__
  return 0.5F + 0.5F * erff(x * 0.70710678F);
#else
  // Hastings' approximation of erfc.
  const float t = 1.0F / (1.0F + 0.2316419F * fabsf(x));
  const float series =
      (((1.061405429F * t - 1.453152027F) * t + 1.421413741F) * t - 0.284496736F) * t + 0.254829592F;
  const float tail = 0.5F * series * t * fast_exp(-0.5F * x * x);
  return x < 0.0F ? tail : 1.0F - tail;
#endif
}

}  // namespace turnout
