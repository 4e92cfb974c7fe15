// The GPU side of core/each.h.
#pragma once

#include "core/each.h"
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"

namespace turnout {

inline constexpr int kItemsPerBlock = 256;

template <typename Work>
__global__ void __launch_bounds__(kItemsPerBlock)
    work_on_items(int64_t items, const __grid_constant__ Work work) {
  ptx::await_previous_kernel();
  const int64_t item = int64_t{blockIdx.x} * kItemsPerBlock + threadIdx.x;
  if (item < items) work(item);
}

template <typename Work>
void for_each_item_gpu(void* stream, int64_t items, const Work& work) {
  cuda::launch(work_on_items<Work>, {ceil_div<int64_t>(items, kItemsPerBlock), kItemsPerBlock}, stream, items,
               work);
}

}  // namespace turnout
