// Numbers the items of work of all groups in a row, and finds the group of one. A warp does so together, and
// each lane holds one of 32 consecutive groups. `Work` describes them:
//
//   GroupSpan span_at(int index)          for any index, past the last group too
//   int count_items(const GroupSpan&)
//   bool ends_with(int index, int rows)   whether no work follows the span at this index, of these rows
#pragma once

#include "cuda/warp.h"
#include "gemm/groups.h"

namespace turnout::gemm {

struct GroupItem {
  GroupSpan span;
  int index;  // among the group's items
};

template <typename Work>
class GroupWalk {
 public:
  __device__ __forceinline__ explicit GroupWalk(const Work& work) : work_(work) { load_groups(); }

  __device__ __forceinline__ const Work& work() const { return work_; }

  // Moves on to an item's group, unless there is no such item. There is no way back.
  __device__ __forceinline__ bool reach(int item) {
    while (item >= items_seen()) {
      if (work_.ends_with(first_ + kLastLane, __shfl_sync(kAllLanes, span_.rows, kLastLane))) return false;
      first_ += kWarpSize;
      load_groups();
    }
    return true;
  }

  // Of the item that was reached.
  __device__ __forceinline__ GroupItem locate(int item) const {
    const int owner = __ffs(__ballot_sync(kAllLanes, item < items_end_)) - 1;
    const auto of_owner = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
    const GroupSpan span{of_owner(span_.group), of_owner(span_.begin), of_owner(span_.rows)};
    return {span, item - (of_owner(items_end_) - work_.count_items(span))};
  }

  // The items up to the groups now held: all of them, once reach() has failed.
  __device__ __forceinline__ int items_seen() const { return __shfl_sync(kAllLanes, items_end_, kLastLane); }

 private:
  static constexpr int kLastLane = kWarpSize - 1;

  __device__ __forceinline__ void load_groups() {
    span_ = work_.span_at(first_ + lane_index());
    items_end_ = items_seen() + sum_up_to_lane(work_.count_items(span_));
  }

  const Work work_;
  int first_ = 0;
  GroupSpan span_{};
  int items_end_ = 0;
};

}  // namespace turnout::gemm
