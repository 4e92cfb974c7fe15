// An expert MLP on one token. Each slot is taken for a group of its own, so nothing is sorted, and the second
// product adds up its rows itself.
#pragma once

#include "core/stage.h"
#include "dispatch/local_id.h"
#include "gemm/problem.h"

namespace turnout::gemm {

inline constexpr int kTokenCounters = 256;

struct TokenSlots {
  dispatch::Plan plan;  // for its ids
  Matrix expert_map;    // optional
  Matrix weights;       // [1, k]

  // Negative if the slot is dropped.
  TURNOUT_HOST_DEVICE int32_t expert_of(int32_t slot) const {
    const int32_t expert = dispatch::local_id(plan, expert_map, slot);
    return expert < plan.num_experts ? expert : -1;
  }
};

// Gives the bits of the sort, `product`, its `next` and a dispatch::GatherReduce. Neither the group table nor
// the order of the slots is read, and the products' results are in the order of the slots.
struct OneToken {
  const Problem& product;
  TokenSlots slots;
  Matrix out;          // [1, columns of the second product], of the token's type
  uint32_t* counters;  // scratch for kTokenCounters
};

// False if that is left to the caller, and so in a rehearsal too.
bool attempt(const Stage& stage, const OneToken& token);

}  // namespace turnout::gemm
