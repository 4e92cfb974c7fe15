// out[r] = epilogue(x[r] w[g]). The weight's stride order and the epilogue are run-time choices, so there is
// one kernel for each type and shape of tile.
#include "cuda/ptx/grid.cuh"
#include "gemm/sm80/backend.h"
#include "gemm/sm80/finish.cuh"
#include "gemm/sm80/pipeline.cuh"

namespace turnout::gemm::sm80 {
namespace {

template <typename T, typename Shape>
__global__ void __launch_bounds__(kTileThreads, 1) multiply_rows(const __grid_constant__ Params given) {
  using Loader = LineLoader<T, Shape>;
  using Sums = Accumulators<T, Shape>;
  ptx::await_previous_kernel();
  if (given.product.epilogue.zero_fill) zero_other_rows(given.product);
  for_each_tile<Shape, Sums>(
      given,
      [](const Params& params, const Tile& tile) { return start<Shape, Loader>(Job(params, tile, 0)); },
      [](const Params& params, const Tile& tile, Loader& loader, Sums& accumulators) {
        const Problem& product = params.product;
#pragma unroll 1
        for (int index = 0;; loader = start<Shape, Loader>(Job(params, tile, index))) {
          multiply(Job(params, tile, index), product.allow_tf32, loader, accumulators);
          if (++index == params.terms.own && product.b.scales)
            apply_factors(product, uniform(tile), accumulators);
          if (index == params.terms.count) break;
        }
      },
      [](const Problem& product, const Tile& tile, Sums& accumulators) {
        finish_tile(product, tile, accumulators);
      });
}

}  // namespace

void run_fprop_or_dgrad(void* stream, const Problem& product) {
  dispatch_float(product.a.dtype(), [&]<typename T>() {
    if constexpr (sizeof(T) == 2) {
      if (takes_narrow_tiles(product))
        return launch_tiles<NarrowTile>(multiply_rows<T, NarrowTile>, stream, product);
    }
    launch_tiles<WideTile>(multiply_rows<T, WideTile>, stream, product);
  });
}

}  // namespace turnout::gemm::sm80
