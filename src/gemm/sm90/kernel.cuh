// The persistent grouped GEMM for Hopper: D[M, N] = A[M, K] B[K, N] for each group, in tiles of 128 x 256 or
// 128 x 128, with one block on each SM.
//
//   warp 0       loads operands by TMA               loaders.cuh
//   warp 1       hands out tiles                     scheduler.cuh
//   warps 2, 3   gather the rows of A, if asked to   loaders.cuh
//                or load the operands' scales        scales.cuh
//   warps 4-11   multiply, and run the epilogue      consumer.cuh or scaled_consumer.cuh
//
// kBKMajor says whether B is contiguous along K. kWgrad selects a wgrad, whose K is the group's
// rows and whose A lies as B does. Otherwise A is contiguous along K.
#pragma once

#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "gemm/sm90/loaders.cuh"
#include "gemm/sm90/scheduler.cuh"

namespace turnout::gemm::sm90 {

inline constexpr int kProducerWarps = 2 + kGatherWarps;
inline constexpr int kThreads = 32 * (kProducerWarps + kConsumerWarps);
static_assert(sizeof(SharedMemory) <= 227 * 1024);

template <bool kWgrad, bool kBKMajor, typename Multiplier>
__global__ void __launch_bounds__(kThreads, 1) grouped_gemm(const __grid_constant__ Params params) {
  // A wgrad's gathering warps hold the addresses of a whole step, and its epilogue needs few registers.
  constexpr int kConsumerRegisters = kWgrad && !Multiplier::kScaled ? 216 : 232;
  constexpr int kProducerRegisters = 3 * 168 - 2 * kConsumerRegisters;
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    prefetch_maps(params);
    initialize_barriers(params, true);
  }
  __syncthreads();
  if (params.tiling.cluster > 1) ptx::barrier_cluster_relaxed();
  // Beside a kernel that has itself waited for all before it (scaled_weights.cu), only L1 may be out of date.
  const bool is_beside = Multiplier::kScaled && !kWgrad && params.awaited_squares != 0;
  is_beside ? __threadfence() : ptx::await_previous_kernel();

  if (warp < kProducerWarps) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp == 0) {
      load_by_tma<kWgrad, kBKMajor>(params);
    } else if (warp == 1) {
      if (ptx::cluster_ctarank() == 0) schedule_tiles<kWgrad>(params, is_beside);
    } else if constexpr (Multiplier::kScaled) {
      Multiplier::load_scales(params, warp == 2);
    } else if (params.gathered) {
      load_by_gather<kWgrad>(params, warp - 2);
    }
  } else {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    Multiplier(params, warp - kProducerWarps, StagePipeline(params)).run();
  }
  if (is_beside) ptx::await_previous_kernel();
  // A block must outlive its partner's arrivals on its barriers.
  __syncwarp();
  if (params.tiling.cluster > 1) ptx::barrier_cluster_relaxed();
}

template <bool kWgrad, bool kBKMajor, typename Multiplier>
void launch_kernel(void* stream, const Params& params) {
  cuda::launch(grouped_gemm<kWgrad, kBKMajor, Multiplier>,
               {params.tiling.blocks, kThreads, sizeof(SharedMemory), params.tiling.cluster}, stream, params);
}

}  // namespace turnout::gemm::sm90
