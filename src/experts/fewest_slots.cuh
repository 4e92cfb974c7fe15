// The sort of a token or two, in one block. Each slot, and then each expert, finds its place by counting the
// slots before it.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "experts/few_slots.h"
#include "experts/slot_work.h"

namespace turnout::experts {

// The three steps run in order, each for all of its items.
struct Comparison : FewSlots {
  static constexpr int kMaxSlots = 64;

  struct Memory {
    int32_t buckets[kMaxSlots];
    int32_t sizes[kMaxSlots];  // of its expert for an expert's first slot, and otherwise 0
  };

  __device__ void read_slot(int slot, Memory& memory) const {
    memory.buckets[slot] = local_id(plan, expert_map, slot);
  }

  __device__ void place_slot(int slot, Memory& memory) const {
    const int32_t bucket = memory.buckets[slot];
    const Range range = rows_of(bucket, memory, groups.rows);
    const int earlier = rows_of(bucket, memory, slot).rows;
    const bool kept = bucket < groups.count;
    plan.order[range.begin + earlier] = slot;
    plan.position[slot] = kept ? range.begin + earlier : -1;
    memory.sizes[slot] = kept && earlier == 0 ? range.rows : 0;
  }

  __device__ void place_expert(int expert, const Memory& memory) const {
    const auto [begin, rows] = rows_of(expert, memory, groups.rows);
    int occupied = 0;
    int place =
        rows == 0 ? expert : 0;  // an empty group follows all lower ones, and the higher ones with rows
    for (int slot = 0; slot < groups.rows; ++slot) {
      const int32_t size = memory.sizes[slot];
      const bool lower = memory.buckets[slot] < expert;
      occupied += size > 0 ? 1 : 0;
      place += (rows == 0 ? size > 0 && !lower : size > rows - (lower ? 1 : 0)) ? 1 : 0;
    }
    groups.enter(place, {expert, begin, rows});
    if (expert == groups.count - 1) *groups.summary = {0, begin + rows, occupied, 0};
  }

 private:
  struct Range {
    int32_t begin;
    int32_t rows;
  };

  // Among the first `slots`.
  __device__ static Range rows_of(int32_t bucket, const Memory& memory, int slots) {
    Range range{};
    for (int slot = 0; slot < slots; ++slot) {
      range.begin += memory.buckets[slot] < bucket ? 1 : 0;
      range.rows += memory.buckets[slot] == bucket ? 1 : 0;
    }
    return range;
  }
};

static __global__ void __launch_bounds__(FewSlots::kMost)
    compare_slots(const __grid_constant__ Comparison few) {
  __shared__ Comparison::Memory memory;
  const int index = threadIdx.x;
  ptx::await_previous_kernel();
  if (index < few.groups.rows) few.read_slot(index, memory);
  __syncthreads();
  if (index < few.groups.rows) few.place_slot(index, memory);
  __syncthreads();
  if (index < few.groups.count) few.place_expert(index, memory);
}

}  // namespace turnout::experts
