// One block, with a thread for each slot and for each expert.
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/warp.h"
#include "experts/few_slots.h"

namespace turnout::experts {
namespace {

__global__ void __launch_bounds__(FewSlots::kMaxExperts)
    sort_few_slots(const __grid_constant__ FewSlots few) {
  __shared__ FewSlots::Memory memory;
  const int index = threadIdx.x;
  ptx::await_previous_kernel();
  if (index < few.groups.rows) few.read_slot(index, memory);
  __syncthreads();
  if (index < few.groups.rows) few.place_slot(index, memory);
  __syncthreads();
  if (index < few.groups.count) few.place_expert(index, memory);
}

}  // namespace

void sort_on_gpu(void* stream, const FewSlots& few) {
  cuda::launch(sort_few_slots, {.threads = round_up(max_of(few.groups.rows, few.groups.count), kWarpSize)},
               stream, few);
}

}  // namespace turnout::experts
