// Which lanes of a warp sort their items into the same bucket.
#pragma once

#include "cuda/warp.h"
#include "dispatch/plan.h"

namespace turnout::dispatch {

template <int kFirstBit, int kEndBit>
__device__ __forceinline__ uint32_t lanes_with_same_bits(int value) {
  uint32_t lanes = kAllLanes;
#pragma unroll
  for (int bit = kFirstBit; bit < kEndBit; ++bit) {
    const bool set = (value & (1 << bit)) != 0;
    lanes &= __ballot_sync(kAllLanes, set) ^ (set ? 0 : kAllLanes);
  }
  return lanes;
}

// The lanes that hold the same bucket. One vote per bit is faster than match.any on mostly distinct values.
__device__ __forceinline__ uint32_t lanes_with(int bucket, int buckets) {
  constexpr int kUsualBits = 9;
  constexpr int kAllBits = 14;
  static_assert(kMaxExperts < 1 << kAllBits);
  const uint32_t lanes = __ballot_sync(kAllLanes, bucket >= 0) & lanes_with_same_bits<0, kUsualBits>(bucket);
  return buckets <= 1 << kUsualBits ? lanes : lanes & lanes_with_same_bits<kUsualBits, kAllBits>(bucket);
}

}  // namespace turnout::dispatch
