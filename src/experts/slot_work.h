// The few steps of the backward pass that touch one number for each slot.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "dispatch/plan.h"

namespace turnout::experts {

// A dropped slot gets the number of experts.
struct FindLocalId {
  Matrix ids;
  DeviceScalar expert_offset;
  int32_t num_experts;
  int32_t* local_ids;

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    const auto slot = static_cast<int32_t>(item);
    const auto k = static_cast<int32_t>(ids.cols);
    local_ids[slot] =
        dispatch::bucket_of(ids.load_index(slot / k, slot % k), expert_offset.load(), num_experts);
  }
};

// Adds up the parts of a routing weight's gradient.
struct SumDots {
  const int32_t* position;
  const float* row_dots;
  int64_t dots_per_row;
  const float* slot_dots;  // optional
  Matrix out;              // [tokens, k]

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    const auto slot = static_cast<int32_t>(item);
    const int32_t row = position[slot];
    float sum = slot_dots != nullptr ? slot_dots[slot] : 0.0F;
    constexpr int kInFlight = 16;
    for (int64_t first = 0; row >= 0 && first < dots_per_row; first += kInFlight) {
      float dots[kInFlight];
      TURNOUT_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        dots[i] = first + i < dots_per_row ? row_dots[row * dots_per_row + first + i] : 0.0F;
      TURNOUT_UNROLL
      for (const float dot : dots) sum += dot;
    }
    const auto k = static_cast<int32_t>(out.cols);
    out.store_float(slot / k, slot % k, sum);
  }
};

}  // namespace turnout::experts
