#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "gemm/batched/elementwise.h"

namespace turnout::gemm::batched {
namespace {

constexpr int kThreads = Blend::kLanes;
constexpr int64_t kMaxBlocks = 1 << 20;

template <bool kMultiplies>
__global__ void __launch_bounds__(kThreads)
    blend_strips(const __grid_constant__ Blend blend, int64_t strips) {
  ptx::await_previous_kernel();
  for (int64_t strip = blockIdx.x; strip < strips; strip += gridDim.x)
    blend.run_lane<kMultiplies>(strip, threadIdx.x);
}

__global__ void __launch_bounds__(kThreads) fill_table(GroupTable table) {
  ptx::await_previous_kernel();
  const int32_t rows = table.rows / table.count;
  for (int32_t group = threadIdx.x; group < table.count; group += kThreads)
    table.enter(group, {group, group * rows, rows});
  if (threadIdx.x == 0) *table.summary = {0, table.rows, table.count, 0};
}

}  // namespace

void run_on_gpu(void* stream, const Blend& blend) {
  cuda::launch(blend.accumulators ? blend_strips<false> : blend_strips<true>,
               {min_of(blend.strips(), kMaxBlocks), kThreads}, stream, blend, blend.strips());
}

void fill_equal_groups(void* stream, const GroupTable& table) {
  cuda::launch(fill_table, {1, kThreads}, stream, table);
}

}  // namespace turnout::gemm::batched
