// Which of a shard's experts a slot goes to.
#pragma once

#include "dispatch/plan.h"

namespace turnout::dispatch {

// The number of experts if the slot is dropped. `map` is optional.
TURNOUT_HOST_DEVICE int32_t local_id(const Plan& plan, const Matrix& map, int32_t slot) {
  const auto k = static_cast<int32_t>(plan.ids.cols);
  int64_t id = plan.ids.load_index(slot / k, slot % k);
  if (map) id = id >= 0 && id < map.rows ? map.load_index(id) : -1;
  return bucket_of(id, plan.expert_offset.load(), plan.num_experts);
}

}  // namespace turnout::dispatch
