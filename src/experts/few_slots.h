// The plan and the group table of a few slots in one step, since a launch costs a decoding step more than the
// sorting does. Each slot, and then each expert, finds its place by counting the slots before it.
#pragma once

#include <cstdint>

#include "experts/slot_work.h"
#include "gemm/groups.h"

namespace turnout::experts {

// The three steps run in order, each for all of its items.
struct FewSlots {
  static constexpr int kMaxSlots = 64;
  static constexpr int kMaxExperts = 1024;

  struct Memory {
    int32_t buckets[kMaxSlots];
    int32_t sizes[kMaxSlots];  // of its expert for an expert's first slot, and otherwise 0
  };

  dispatch::Plan plan;  // group_sizes stays unwritten
  gemm::GroupTable groups;
  Matrix expert_map;  // optional

  bool fits() const { return groups.rows <= kMaxSlots && groups.count > 0 && groups.count <= kMaxExperts; }

  TURNOUT_HOST_DEVICE void read_slot(int slot, Memory& memory) const {
    memory.buckets[slot] = local_id(plan, expert_map, slot);
  }

  TURNOUT_HOST_DEVICE void place_slot(int slot, Memory& memory) const {
    const int32_t bucket = memory.buckets[slot];
    const Range range = rows_of(bucket, memory, groups.rows);
    const int earlier = rows_of(bucket, memory, slot).rows;
    const bool kept = bucket < groups.count;
    plan.order[range.begin + earlier] = slot;
    plan.position[slot] = kept ? range.begin + earlier : -1;
    memory.sizes[slot] = kept && earlier == 0 ? range.rows : 0;
  }

  TURNOUT_HOST_DEVICE void place_expert(int expert, const Memory& memory) const {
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
  TURNOUT_HOST_DEVICE static Range rows_of(int32_t bucket, const Memory& memory, int slots) {
    Range range{};
    for (int slot = 0; slot < slots; ++slot) {
      range.begin += memory.buckets[slot] < bucket ? 1 : 0;
      range.rows += memory.buckets[slot] == bucket ? 1 : 0;
    }
    return range;
  }
};

inline void sort_on_cpu(const FewSlots& few) {
  FewSlots::Memory memory{};
  for (int slot = 0; slot < few.groups.rows; ++slot) few.read_slot(slot, memory);
  for (int slot = 0; slot < few.groups.rows; ++slot) few.place_slot(slot, memory);
  for (int expert = 0; expert < few.groups.count; ++expert) few.place_expert(expert, memory);
}

void sort_on_gpu(void* stream, const FewSlots& few);

}  // namespace turnout::experts
