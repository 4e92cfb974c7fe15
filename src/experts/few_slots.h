// The plan and the group table of a few slots in one launch, since a launch costs a decoding step more than
// the sorting does.
#pragma once

#include "dispatch/plan.h"
#include "gemm/groups.h"

namespace turnout::experts {

struct FewSlots {
  static constexpr int kMost = 1024;  // slots, and experts

  dispatch::Plan plan;  // group_sizes stays unwritten
  gemm::GroupTable groups;
  Matrix expert_map;  // optional

  bool fits() const { return groups.rows <= kMost && groups.count > 0 && groups.count <= kMost; }
};

void sort_on_gpu(void* stream, const FewSlots& few);

}  // namespace turnout::experts
