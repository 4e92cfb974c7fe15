// The packed product of few rows on Hopper: persistent, and computed transposed as the portable one is. It
// can run a product's `next` too, as gemm/sm90/chain.cuh does for plain weights.
//
//   warps 0-7    dequantize and multiply                          consumer.cuh
//   warps 8-11   copy the rows of x                               row_loaders.cuh
//   warp 12      draws tiles, and loads their codes by TMA        weight_loaders.cuh
//   warp 13      loads their scales
//   warps 14-15  run the epilogue                                 epilogue.cuh
//
// With *low* tiles, of 8 rows, two blocks fit on an SM.
#pragma once

#include "cuda/launch.h"
#include "gemm/sm90/packed/consumer.cuh"
#include "gemm/sm90/packed/epilogue.cuh"
#include "gemm/sm90/packed/row_loaders.cuh"
#include "gemm/sm90/packed/token_sum.cuh"
#include "gemm/sm90/packed/weight_loaders.cuh"

namespace turnout::gemm::packed::sm90 {

template <typename T, typename Sizes, bool kLow>
__global__ void __launch_bounds__(kWarps* kWarpSize, kLow ? 2 : 1)
    stream_packed(const __grid_constant__ Launch launch) {
  constexpr int kConsumerRegisters = kLow ? 72 : 176;
  constexpr int kRowRegisters = kLow ? 56 : 96;
  constexpr int kOtherRegisters = kLow ? 56 : 64;
  const int warp = uniform(warp_index());
  if (warp == 0) initialize_barriers();
  if (warp == 1 && lane_index() < 2 * launch.product_count)
    ptx::prefetch_tensormap(launch.maps[lane_index() / 2][lane_index() % 2]);
  __syncthreads();
  // One token's second product loads its weights while the first still runs.
  const bool sums = kLow && launch.token_out;
  if (!sums) ptx::await_previous_kernel();

  if (warp < kConsumerWarps) {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    zero_other_rows(launch.products[0], kConsumerWarps * kWarpSize);
    if constexpr (kLow) {
      if (!sums) zero_arrivals(launch);
      run_with_codec<LowConsumer, T, Sizes::kBits>(launch.products[0].format(), launch, warp);
      if (sums && warp == 0) sum_if_last<T>(launch);
    } else {
      run_with_codec<TallConsumer, T, Sizes::kBits>(launch.products[0].format(), launch, warp);
    }
  } else if (warp < kConsumerWarps + kRowWarps) {
    ptx::setmaxnreg_dec<kRowRegisters>();
    if (sums) ptx::await_previous_kernel();
    load_rows<Sizes, kLow>(launch, warp - kConsumerWarps);
  } else {
    ptx::setmaxnreg_dec<kOtherRegisters>();
    if (warp % 4 == 0) return draw_and_load_codes<Sizes, kLow>(launch);
    if (warp % 4 == 1) return load_scales<Sizes>(launch);
    finish_tiles<T>(launch);
    if (sums) meet_for_sum();
  }
}

template <typename T>
void launch_kernel(void* stream, const Launch& launch, int64_t blocks, size_t shared_bytes) {
  const auto kernel_of = [&]<typename Sizes>() {
    return launch.tile_rows == kLowRows ? stream_packed<T, Sizes, true> : stream_packed<T, Sizes, false>;
  };
  const bool nibbles = quant::element_bits(launch.products[0].format().family) == 4;
  cuda::launch(
      nibbles ? kernel_of.template operator()<Sizes<4>>() : kernel_of.template operator()<Sizes<8>>(),
      {blocks, kWarps * kWarpSize, shared_bytes}, stream, launch);
}

}  // namespace turnout::gemm::packed::sm90
