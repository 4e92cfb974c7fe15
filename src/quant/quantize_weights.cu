// Quantization to the formats that are for weights, on any GPU: a few lanes of a warp share each block.
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "quant/weight_encoder.h"

namespace turnout::quant {
namespace {

constexpr int kThreads = 256;

// Two lanes take the shortest INT4 block in one step, and a whole warp takes a row.
template <Family kFamily>
constexpr int kLanes = kFamily == Family::kInt4 ? 2 : 32;

template <Family kFamily, typename T>
__global__ void __launch_bounds__(kThreads) quantize_weight_blocks(const __grid_constant__ QuantizeJob job) {
  constexpr int kSharing = kLanes<kFamily>;
  ptx::await_previous_kernel();
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kSharing;
  if (index >= count_weight_blocks(job.out)) return;
  const uint32_t sharers = (~0U >> (32 - kSharing)) << (threadIdx.x % 32 / kSharing * kSharing);
  WeightBlock<kFamily, T>(job, index).encode(threadIdx.x % kSharing, kSharing, [sharers](float value) {
#pragma unroll
    for (int distance = 1; distance < kSharing; distance *= 2)
      value = fmaxf(value, __shfl_xor_sync(sharers, value, distance));
    return value;
  });
}

}  // namespace

void quantize_weights_on_gpu(void* stream, const QuantizeJob& job) {
  dispatch_weight_block(job, [&]<Family kFamily, typename T>() {
    const int64_t blocks = ceil_div<int64_t>(count_weight_blocks(job.out), kThreads / kLanes<kFamily>);
    cuda::launch(quantize_weight_blocks<kFamily, T>, {blocks, kThreads}, stream, job);
  });
}

}  // namespace turnout::quant
