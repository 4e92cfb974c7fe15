// The size of a warp, a thread's place in its own, and sums along it.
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

// For a value that all lanes share. Once the compiler knows, it keeps what follows from it in uniform
// registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// The sum of the values up to and including this lane's, within each run of kLanes lanes.
template <int kLanes = kWarpSize, typename T>
__device__ __forceinline__ T sum_up_to_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, value, distance, kLanes);
    if (static_cast<int>(threadIdx.x % kLanes) >= distance) value += lower;
  }
  return value;
}
#endif

}  // namespace turnout
