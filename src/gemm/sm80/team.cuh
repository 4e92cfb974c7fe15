// A block is two teams that work on their own items, so that one multiplies or loads while the other stores.
// Two blocks could do the same, but would spread over more SMs than a limit allows.
#pragma once

#include <cstdint>

#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/warp.h"

namespace turnout::gemm::sm80 {

inline constexpr int kTeams = 2;

template <int kThreadCount, typename Shared>
struct Team {
  static constexpr int kThreads = kThreadCount;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kBlockThreads = kTeams * kThreads;

  static cuda::LaunchShape launch_shape(int64_t most_items) {
    return {.blocks = clamp<int64_t>(most_items, 1, cuda::usable_sms()),
            .threads = kBlockThreads,
            .shared_bytes = kTeams * sizeof(Shared)};
  }

  static __device__ int thread() { return threadIdx.x % kThreads; }
  static __device__ int warp() { return thread() / kWarpSize; }
  static __device__ int lane() { return threadIdx.x % kWarpSize; }

  // Among the teams of the grid. Every SM gets one item before any gets two.
  static __device__ int index() { return blockIdx.x + in_block() * gridDim.x; }
  static __device__ int count() { return kTeams * gridDim.x; }

  static __device__ void sync() { __barrier_sync_count(1 + in_block(), kThreads); }

  static __device__ Shared& shared() {
    extern __shared__ __align__(128) uint4 team_memory[];
    return reinterpret_cast<Shared*>(team_memory)[in_block()];
  }

 private:
  static __device__ int in_block() { return threadIdx.x / kThreads; }
};

}  // namespace turnout::gemm::sm80
