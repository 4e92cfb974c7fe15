// The size of a warp, and a thread's place in its own.
#pragma once

#include <cstdint>

namespace turnout {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFFU;

#ifdef __CUDACC__
__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

__device__ __forceinline__ int64_t warp_in_grid() {
  return int64_t{blockIdx.x} * (blockDim.x / kWarpSize) + warp_index();
}
#endif

}  // namespace turnout
