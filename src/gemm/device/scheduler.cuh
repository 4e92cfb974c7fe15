// How the blocks of a persistent kernel share out work, and hand each other rows, through the group table.
//
// A GroupWalk numbers the items of work of all groups in a row, and finds the group of one. A warp does so
// together, and each lane holds one of 32 consecutive groups. `Work` describes them:
//
//   GroupSpan span_at(int index)          for any index, past the last group too
//   int count_items(const GroupSpan&)
//   bool ends_with(int index, int rows)   whether no work follows the span at this index, of these rows
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/warp.h"
#include "gemm/groups.h"

namespace turnout::gemm {

struct GroupItem {
  GroupSpan span;
  int index;  // among the group's items
};

// A lane's part of a walk.
struct WalkState {
  int first;
  GroupSpan span;
  int items_end;
};

template <typename Work>
class GroupWalk {
 public:
  __device__ __forceinline__ explicit GroupWalk(const Work& work) : work_(work) { load_groups(); }

  // Goes on from where another stood, which need not have been kept in registers meanwhile.
  __device__ __forceinline__ GroupWalk(const Work& work, const WalkState& state)
      : work_(work), first_(state.first), span_(state.span), items_end_(state.items_end) {}

  __device__ __forceinline__ WalkState state() const { return {first_, span_, items_end_}; }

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

// Items differ in cost, with a group's size and at ragged edges, so one warp of each block or cluster draws
// them from a counter instead of taking turns. Which block computes a tile changes no bit of it.
//
// A kernel that runs a product and its `next` draws every item, the first product's first. Those wait for
// nothing, and a running block holds each, so the kernel ends however few of its blocks run at a time.
class TileCounter {
 public:
  __device__ __forceinline__ TileCounter(const GroupTable& groups, int drawers)
      : groups_(groups), drawers_(drawers), drawn_(draw()) {}
  // Each drawer starts with the item of its own index, without drawing.
  __device__ __forceinline__ TileCounter(const GroupTable& groups, int drawers, int index)
      : groups_(groups), drawers_(drawers), drawn_(index - drawers), items_before_(-drawers) {}

  // Calls body(GroupItem) for this warp's items of one product, and draws the next after each.
  template <typename Work, typename Body>
  __device__ __forceinline__ void for_each_item(GroupWalk<Work>& walk, Body&& body) {
    for (int item; walk.reach(item = uniform(drawn_) - items_before_); drawn_ = draw())
      body(walk.locate(item));
    items_before_ += walk.items_seen();
  }

  // The same in steps, for a warp that has other work in between: take() until it fails, and draw_next()
  // after each item.
  template <typename Work>
  __device__ __forceinline__ bool take(GroupWalk<Work>& walk, GroupItem& taken) {
    const int item = uniform(drawn_) - items_before_;
    if (!walk.reach(item)) {
      items_before_ += walk.items_seen();
      return false;
    }
    taken = walk.locate(item);
    return true;
  }
  __device__ __forceinline__ void draw_next() { drawn_ = draw(); }

  // After the last product. Whoever made the last draw of all resets the counter for the next kernel.
  __device__ __forceinline__ void retire() const {
    if (lane_index() == 0 && drawn_ == items_before_ + drawers_ - 1) groups_.summary->tile_counter = 0;
  }

 private:
  // Only lane 0 gets it. ptxas would share an atomicAdd's result among the lanes, and wait for it at once.
  __device__ __forceinline__ int draw() const {
    return lane_index() == 0 ? atomicInc(&groups_.summary->tile_counter, INT32_MAX) : 0;
  }

  const GroupTable& groups_;
  const int drawers_;
  int drawn_;
  int items_before_ = 0;
};

// One thread reports rows that are stored in one column of tiles. A barrier lies between it and their
// writers.
__device__ __forceinline__ void report_rows(const GroupTable& groups, int group, int rows) {
  ptx::add_release(&groups.progress[group], rows);
}

// Until all `rows` of a group have been reported in each column of tiles.
__device__ __forceinline__ void await_group(const GroupTable& groups, int group, uint32_t rows,
                                            int tile_cols) {
  while (ptx::load_acquire(&groups.progress[group]) != rows * tile_cols) __nanosleep(20);
  __syncwarp();
}

}  // namespace turnout::gemm
