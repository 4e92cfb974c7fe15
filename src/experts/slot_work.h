// The few steps that touch one number for each slot.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "dispatch/local_id.h"
#include "gemm/groups.h"

namespace turnout::experts {

struct FindLocalId {
  dispatch::Plan plan;
  Matrix map;
  int32_t* local_ids;

  TURNOUT_HOST_DEVICE void operator()(int64_t slot) const {
    local_ids[slot] = local_id(plan, map, static_cast<int32_t>(slot));
  }
};

// The plan of rows that are sorted already, each of which is its own slot.
struct NumberRows {
  gemm::GroupTable groups;
  int32_t* order;
  int32_t* position;
  int32_t* local_ids;  // optional

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    const auto row = static_cast<int32_t>(item);
    const gemm::GroupSummary summary = *groups.summary;
    order[row] = row;
    position[row] = row >= summary.begin && row < summary.end ? row : -1;
    if (local_ids == nullptr) return;
    int32_t group = groups.count;
    for (int32_t i = 0; i < summary.occupied; ++i) {
      const gemm::GroupSpan span = groups.spans[i];
      if (row >= span.begin && row - span.begin < span.rows) group = span.group;
    }
    local_ids[row] = group;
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
