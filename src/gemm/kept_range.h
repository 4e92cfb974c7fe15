// The pre-activations that may set the scale of a block that is kept in 8 bits.
//
// A gate below the floor is *dead*: the curve and its slope are next to nothing, and so is what its up adds.
// Beyond the activation's limit, nothing depends on a gate's or an up's size. Such values would only cost
// their neighbours precision, so the scale is found without them, and they saturate.
#pragma once

#include "gemm/activation.h"
#include "quant/e3m4.h"

namespace turnout::gemm {

// Each word holds two bfloat16 values.
struct KeptRange {
  uint32_t floor;
  uint32_t ceiling;   // so far past the limit that its code is past it too
  uint32_t ordinary;  // the amaxes of gates and of ups up to which all of a block is in range

  // What the gates count for.
  TURNOUT_HOST_DEVICE uint32_t of_gates(uint32_t gates) const {
    return quant::clamp_pair(gates, floor, ceiling);
  }
  TURNOUT_HOST_DEVICE uint32_t of_ups(uint32_t ups, uint32_t gates) const {
    return quant::saturate_pair(ups, ceiling) & ~quant::less_mask(gates, floor);
  }
};

// Below minus this, the curve and its slope are at most about 1e-5. A scale reaches to 1.75 times a power of
// two.
inline float dead_depth(const Activation& activation) {
  if (activation.curve == Curve::kRelu || activation.curve == Curve::kReluSquared) return 0;
  if (activation.curve == Curve::kGelu || activation.curve == Curve::kGeluTanh) return 7;
  // A steeper swish keeps this depth, since a dead gate near zero could be rounded to a live one.
  return 14 / min_of(activation.alpha, 1.0F);
}

inline KeptRange kept_range(const Activation& activation) {
  const float depth = dead_depth(activation);
  const float ceiling = activation.limit * (1 + 1.0F / 8);
  const auto pair = quant::round_pair<BFloat16>;
  return {pair(-depth, -depth), pair(ceiling, ceiling), pair(min_of(depth, ceiling), ceiling)};
}

}  // namespace turnout::gemm
