// From a block's amax to its scale, by each format's rule. Every operation is one IEEE float32 operation, in
// TransformerEngine's order: a reciprocal in place of a division, or the reverse, changes bytes.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/narrow_floats.h"
#include "quant/format.h"

namespace turnout::quant {

enum class ScaleRule : uint8_t { kUp, kFloor, kDeepGemm };

struct BlockScale {
  float multiplier;  // takes a value to its code's
  uint32_t stored;   // a byte, or the bits of a float
};

inline constexpr uint32_t kExponentBits = 0x7F800000U;
inline constexpr uint32_t kMantissaBits = 0x007FFFFFU;
inline constexpr float kNvFp4Range = kMaxE2M1 * E4M3::kMax;

// The larger of `amax` and |value|, skipping NaN.
TURNOUT_HOST_DEVICE float update_amax(float amax, float value) {
#ifdef __CUDA_ARCH__
  return fmaxf(amax, fabsf(value));
#else
  const uint32_t magnitude = bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
  return bit_cast<float>(max_of(bit_cast<uint32_t>(amax), magnitude > kExponentBits ? 0 : magnitude));
#endif
}

TURNOUT_HOST_DEVICE float amax_of(const Run& run) {
  float amax = 0;
  TURNOUT_UNROLL
  for (const float value : run.values) amax = update_amax(amax, value);
  return amax;
}

// Infinity if the run has a NaN, and otherwise 0.
TURNOUT_HOST_DEVICE float amax_of_nans(const Run& run) {
  bool found = false;
  TURNOUT_UNROLL
  for (const float value : run.values) found |= std::isnan(value);
  return found ? INFINITY : 0;
}

// `largest` is the element type's largest value, and `inverse` the float nearest to its reciprocal.
TURNOUT_HOST_DEVICE BlockScale mx_scale(float amax, float largest, float inverse, ScaleRule rule) {
  const auto exponent = [](float value) { return static_cast<int>(bit_cast<uint32_t>(value) >> 23); };
  const auto ratio = bit_cast<uint32_t>(amax * inverse);
  uint32_t code = ratio <= 0x400000U ? 0 : (ratio + kMantissaBits) >> 23;
  if (rule == ScaleRule::kFloor) code = max_of(exponent(amax) - exponent(largest) + 127, 0);
  if (amax > FLT_MAX) code = 254;
  return {bit_cast<float>(max_of((254 - code) << 23, 0x400000U)), code};
}

class NvFp4Scaling {
 public:
  NvFp4Scaling() = default;

  TURNOUT_HOST_DEVICE explicit NvFp4Scaling(float part_amax) {
    float encode = min_of(kNvFp4Range / part_amax, FLT_MAX);
    if (part_amax == 0 || encode == 0) encode = 1;
    decode_ = 1 / encode;
    amax_to_scale_ = encode * (1 / kMaxE2M1);
  }

  // Below 127.
  TURNOUT_HOST_DEVICE uint32_t code_for(float amax) const {
    return encode_fp8<E4M3>(rounded_product(amax, amax_to_scale_));
  }

  TURNOUT_HOST_DEVICE float multiplier_for(uint32_t code) const {
    const float step = decode_fp8<E4M3>(code) * decode_;
    // Dividing by zero would give the same, on the GPU's slow path.
    return step == 0 ? FLT_MAX : min_of(1 / step, FLT_MAX);
  }

 private:
  float decode_ = 1;
  float amax_to_scale_ = 1;
};

// `on_overflow` stands in for a multiplier that float32 cannot hold.
TURNOUT_HOST_DEVICE BlockScale fp8_scale(float amax, float largest, float on_overflow, bool pow2) {
  float multiplier = amax == 0 || amax > FLT_MAX ? 1 : largest / amax;
  if (multiplier > FLT_MAX) multiplier = on_overflow;
  if (pow2) multiplier = bit_cast<float>(bit_cast<uint32_t>(multiplier) & kExponentBits);
  return {multiplier, bit_cast<uint32_t>(1 / multiplier)};
}

TURNOUT_HOST_DEVICE BlockScale deepgemm_scale(float amax, bool pow2) {
  auto scale = bit_cast<uint32_t>(max_of(amax, 1e-4F) / E4M3::kMax);
  if (pow2) scale = (scale + kMantissaBits) & kExponentBits;
  return {1 / bit_cast<float>(scale), scale};
}

}  // namespace turnout::quant
