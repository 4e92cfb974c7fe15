// NVFP4's random Hadamard transform of a run: w[j] = sum over i of v[i] sign[i] (-1)^popcount(i & j) / 4.
//
// Butterflies in a fixed order give the same bits on every backend, which tensor cores would not.
#pragma once

#include "core/floats.h"
#include "quant/format.h"

namespace turnout::quant {

TURNOUT_HOST_DEVICE constexpr float hadamard_weight(int index) {
  constexpr uint32_t kNegatedInputs = 0xD7E8;
  return ((kNegatedInputs >> index) & 1U) != 0 ? -0.25F : 0.25F;
}

// Undoes the signs, for a transform that is to have none.
TURNOUT_HOST_DEVICE void cancel_signs(Run& run) {
  TURNOUT_UNROLL
  for (int i = 0; i < kRunLength; ++i)
    run.values[i] = hadamard_weight(i) < 0 ? -run.values[i] : run.values[i];
}

template <int kDistance>
TURNOUT_HOST_DEVICE void butterflies(Run& run) {
  TURNOUT_UNROLL
  for (int i = 0; i < kRunLength; ++i) {
    if ((i & kDistance) != 0) continue;
    const float first = run.values[i];
    const float second = run.values[i | kDistance];
    run.values[i] = first + second;
    run.values[i | kDistance] = first - second;
  }
  if constexpr (2 * kDistance < kRunLength) butterflies<2 * kDistance>(run);
}

// The weights' products are exact, so fusing them changes nothing. Adding zero makes each sum start at +0.
TURNOUT_HOST_DEVICE void hadamard_transform(Run& run, bool is_unsigned) {
  if (is_unsigned) cancel_signs(run);
  TURNOUT_UNROLL
  for (int i = 0; i < kRunLength; i += 2) {
    const float first = run.values[i] * hadamard_weight(i) + 0.0F;
    const float second = run.values[i + 1];
    run.values[i] = first + second * hadamard_weight(i + 1);
    run.values[i + 1] = first + second * -hadamard_weight(i + 1);
  }
  butterflies<2>(run);
}

// What is quantized: the transform, rounded to bfloat16.
TURNOUT_HOST_DEVICE void rounded_hadamard_transform(Run& run, bool is_unsigned) {
  hadamard_transform(run, is_unsigned);
  TURNOUT_UNROLL
  for (float& value : run.values) {
#ifdef __CUDA_ARCH__
    // The upper half of a pair whose lower half is zero is already a float32.
    value = bit_cast<float>(static_cast<__nv_bfloat162_raw>(__floats2bfloat162_rn(0.0F, value)));
#else
    value = round_to<BFloat16>(value);
#endif
  }
}

TURNOUT_HOST_DEVICE void inverse_hadamard_transform(Run& run, bool is_unsigned) {
  butterflies<1>(run);
  TURNOUT_UNROLL
  for (int i = 0; i < kRunLength; ++i) run.values[i] *= hadamard_weight(i);
  if (is_unsigned) cancel_signs(run);
}

}  // namespace turnout::quant
