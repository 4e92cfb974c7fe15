// The product of many rows and packed weights: the main kernel's tiles, scheduler and epilogues around a main
// loop that dequantizes the weights in registers. Only wgmma's left operand can come from there, so a tile is
// computed transposed, and turned back on its way to the staging buffers.
//
//   warps 0-7     dequantize and multiply                consumer.cuh
//   warps 8-11    run the epilogue of the tile before
//   warp 12       loads codes and rows by TMA            loaders.cuh
//   warp 13       hands out tiles
//   warps 14-15   gather an fprop's rows                 loaders.cuh
//                 or prepare a dgrad's scales            dgrad_scales.cuh
#pragma once

#include "cuda/launch.h"
#include "gemm/sm90/epilogue_activation.cuh"
#include "gemm/sm90/epilogue_store.cuh"
#include "gemm/sm90/large_packed/consumer.cuh"
#include "gemm/sm90/large_packed/dgrad.cuh"
#include "gemm/sm90/large_packed/fprop.cuh"
#include "gemm/sm90/large_packed/loaders.cuh"
#include "gemm/sm90/scheduler.cuh"

namespace turnout::gemm::sm90::large_packed {

// A warp takes every fourth strip.
template <typename T, typename TileEpilogue>
__device__ __forceinline__ void finish_tiles(const Params& params, int warp) {
  TileEpilogue epilogue{params};
  TileQueue tiles(params);
  PipelineState staged(1);
  for (Tile tile; (tile = next_tile(tiles)).steps != Tile::kNoMore; staged.advance()) {
    const int pieces = (is_wide(params, tile.n) ? 2 : 1) * TileEpilogue::kPiecesPerHalf;
#pragma unroll 1
    for (int index = warp; index == warp || index * kWarpRows < tile.height; index += kEpilogueWarps) {
      const Strip strip = strip_of(tile, index);
      epilogue.prepare(strip);
      if (index == warp) staged.wait(memory().staging_full);
#pragma unroll 1
      for (int piece = 0; piece < pieces && strip.rows > 0; ++piece) {
        const int half = piece >= TileEpilogue::kPiecesPerHalf ? 1 : 0;
        epilogue.run_piece(strip, half, piece & (TileEpilogue::kPiecesPerHalf - 1),
                           StagingBuffer<T>(index, staging_address(half, index * kWarpRows)));
      }
    }
    staged.arrive(memory().staging_empty);
  }
}

template <typename T, bool kDgrad>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    multiply_large_packed(const __grid_constant__ Launch launch, bool stores) {
  // A dgrad's consumers would gain from more too, but the warps that prepare its zero points would spill.
  constexpr int kConsumerRegisters = kDgrad ? 184 : 192;
  constexpr int kEpilogueRegisters = kDgrad ? 80 : 72;
  constexpr int kLoaderRegisters = kDgrad ? 64 : 56;
  const Params& params = launch.product;
  const int warp = uniform(warp_index());
  if (warp == 0) initialize_pipelines(launch, kDgrad);
  if (threadIdx.x == kWarpSize) prefetch_maps(params);
  __syncthreads();
  ptx::await_previous_kernel();

  if (warp < kConsumerWarps) {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<T, std::conditional_t<kDgrad, Dgrad<T>, Fprop<T>>>(launch, warp).run();
  } else if (warp < kConsumerWarps + kEpilogueWarps) {
    ptx::setmaxnreg_dec<kEpilogueRegisters>();
    if (stores) return finish_tiles<T, StoreEpilogue<T, false>>(params, warp % 4);
    finish_tiles<T, std::conditional_t<kDgrad, ActivateGradEpilogue<T>, ActivateEpilogue<T>>>(params,
                                                                                              warp % 4);
  } else {
    ptx::setmaxnreg_dec<kLoaderRegisters>();
    if (warp % 4 == 1) return schedule_tiles<false>(params);
    if constexpr (kDgrad) {
      if (warp % 4 == 0) return load_by_tma<NoScales>(launch);
      packed::run_with_codec<TermWriter, T>(launch.format(), launch, warp % 2);
    } else if (warp % 4 == 0) {
      launch.format().has_float_scales() ? load_by_tma<FloatScales>(launch)
                                         : load_by_tma<ShortScales>(launch);
    } else if (params.gathered) {
      launch.step_terms == kTileK ? load_by_gather<1>(launch, warp % 2) : load_by_gather<2>(launch, warp % 2);
    }
  }
}

template <typename T, bool kDgrad>
void launch_kernel(void* stream, const Launch& launch, Finish finish) {
  cuda::launch(multiply_large_packed<T, kDgrad>,
               {launch.product.tiling.blocks, kWarps * kWarpSize, sizeof(SharedMemory)}, stream, launch,
               finish == Finish::kStore);
}

}  // namespace turnout::gemm::sm90::large_packed
