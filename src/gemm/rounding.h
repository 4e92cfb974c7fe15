// Rounds a block of activations as the recipe "fp8_block" does, for Problem::rounds_rows.
#pragma once

#include "quant/scaling.h"

namespace turnout::gemm {

// The scale is a power of two, so bfloat16 holds the results. A block with an infinity stays as it is.
class BlockRounding {
 public:
  TURNOUT_HOST_DEVICE explicit BlockRounding(float amax)
      : finite_(amax <= FLT_MAX), scale_(quant::fp8_scale(amax, E4M3::kMax, 0x1p127F, true)) {}

  TURNOUT_HOST_DEVICE void round(float& first, float& second) const {
    if (!finite_) return;
    const uint32_t codes = encode_fp8_pair<E4M3>(first * scale_.multiplier, second * scale_.multiplier);
    decode_fp8_pair<E4M3>(codes, first, second);
    first *= bit_cast<float>(scale_.stored);
    second *= bit_cast<float>(scale_.stored);
  }

 private:
  bool finite_;
  quant::BlockScale scale_;
};

}  // namespace turnout::gemm
