// out[g] = factors[g] * (left[rows of g]^T right[rows of g]). One block sums a tile over all the rows of its
// group.
#include "cuda/ptx/grid.cuh"
#include "gemm/sm80/backend.h"
#include "gemm/sm80/finish.cuh"
#include "gemm/sm80/pipeline.cuh"

namespace turnout::gemm::sm80 {
namespace {

template <typename T, typename Shape>
__global__ void __launch_bounds__(kTileThreads, 1) multiply_groups(const __grid_constant__ Params given) {
  using Loader = DepthLoader<T, Shape>;
  using Sums = Accumulators<T, Shape>;
  ptx::await_previous_kernel();
  for_each_tile<Shape, Sums>(
      given, [](const Params& params, const Tile& tile) { return start<Shape, Loader>(Job(params, tile)); },
      [](const Params& params, const Tile& tile, Loader& loader, Sums& accumulators) {
        const Problem& product = params.product;
        multiply(Job(params, tile), product.allow_tf32, loader, accumulators);
      },
      [](const Problem& product, const Tile& tile, Sums& accumulators) {
        if (product.b.scales && tile.depth.count > 0) {
          combine_columns(
              product, tile, accumulators,
              [&](int64_t /*col*/) { return column_factor(product, tile.group, 0); },
              [](float sum, float factor) { return __fmul_rn(sum, factor); });
        }
        store_tile<T>(product.out.data[tile.group], product.epilogue.accumulate, tile, accumulators);
      });
}

}  // namespace

void run_wgrad(void* stream, const Problem& given) {
  const Problem product = oriented(given);
  dispatch_float(product.a.dtype(), [&]<typename T>() {
    if constexpr (sizeof(T) == 2) {
      if (takes_narrow_tiles(product))
        return launch_tiles<NarrowTile>(multiply_groups<T, NarrowTile>, stream, product);
    }
    launch_tiles<WideTile>(multiply_groups<T, WideTile>, stream, product);
  });
}

}  // namespace turnout::gemm::sm80
