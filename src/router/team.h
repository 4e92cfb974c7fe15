// A team is the threads that share one token: a few lanes of a warp on the GPU, one thread on the CPU. Code
// that is written for a team runs on both. All teams of a warp must reach `sum`, `max` and `sync` together,
// so one that has no token left repeats another's and is not `live`: it writes nothing.
#pragma once

#include <cstdint>

#include "cuda/warp.h"
#include "router/scores.h"

// Before a loop of few turns, which the device compiler would otherwise unroll into hundreds of instructions.
#ifdef __CUDA_ARCH__
#define TURNOUT_ROLLED _Pragma("unroll 1")
#else
#define TURNOUT_ROLLED
#endif

namespace turnout::router {

struct Solo {
  static constexpr int lane = 0;   // NOLINT(readability-identifier-naming): a variable in other teams
  static constexpr int width = 1;  // NOLINT(readability-identifier-naming)

  template <typename T>
  TURNOUT_HOST_DEVICE T sum(T value) const {
    return value;
  }
  template <typename T>
  TURNOUT_HOST_DEVICE T max(T value) const {
    return value;
  }
  TURNOUT_HOST_DEVICE void sync() const {}
};

#ifdef __CUDACC__

struct Lanes {
  static constexpr int kMinWidth = 8;
  int width;  // 8, 16 or 32
  int lane;

  __device__ explicit Lanes(int lanes) : width(lanes), lane(threadIdx.x & (lanes - 1)) {}

  template <typename T, typename Combine>
  __device__ __forceinline__ T reduce(T value, Combine combine) const {
#pragma unroll
    for (int step = 1; step < kMinWidth; step *= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
    if (width == kMinWidth) return value;
    value = combine(value, __shfl_xor_sync(kAllLanes, value, 8));
    return width == 16 ? value : combine(value, __shfl_xor_sync(kAllLanes, value, 16));
  }
  template <typename T>
  __device__ __forceinline__ T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }
  template <typename T>
  __device__ __forceinline__ T max(T value) const {
    return reduce(value, [](T a, T b) { return ::max(a, b); });
  }
  __device__ __forceinline__ void sync() const { __syncwarp(); }
};

#endif

// Calls `emit(place, index)` in every lane for the `wanted` best of `count` keys, best first, and returns the
// last one's rank. `key_at(index)` is `ordered`.
template <typename Team, typename KeyAt, typename Emit>
TURNOUT_HOST_DEVICE Rank pick_best(const Team& team, int count, int wanted, const KeyAt& key_at,
                                   const Emit& emit) {
  Rank previous = ~Rank{0};
  TURNOUT_ROLLED
  for (int place = 0; place < wanted; ++place) {
    Rank best = 0;
    TURNOUT_ROLLED
    for (int index = team.lane; index < count; index += team.width) {
      const Rank rank = rank_of(key_at(index), index);
      best = max_of(best, rank < previous ? rank : 0);
    }
    previous = team.max(best);
    emit(place, index_of(previous));
  }
  return previous;
}

}  // namespace turnout::router
