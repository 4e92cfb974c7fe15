// out[g] = factors[g] * (left[rows of g]^T right[rows of g]). One team sums a tile over all the rows of its
// group.
#include "cuda/ptx/grid.cuh"
#include "gemm/portable/backend.h"
#include "gemm/portable/epilogues.cuh"

namespace turnout::gemm::portable {
namespace {

struct Params {
  OrientedProduct product;
  Matrix factors;
  bool accumulate;
};

template <typename T>
__device__ __forceinline__ void compute_tile(const Params& params, const GroupTile& tile) {
  const OrientedProduct& product = params.product;
  const auto [span, rows, cols] = tile;
  DepthLoader<T> left[2] = {{product.left, rows, span.begin, span.rows},
                            {product.left, rows.next_panel(), span.begin, span.rows}};
  DepthLoader<T> right[2] = {{product.right, cols, span.begin, span.rows},
                             {product.right, cols.next_panel(), span.begin, span.rows}};
  WarpSums sums;
  multiply_tile<T>(left, right, span.rows, rows.count, sums);
  if (params.factors && span.rows > 0) {
    const float factor = *params.factors.at<float>(span.group);
    sums.scale_columns([&](int /*col*/) { return factor; });
  }
  store_tile({.out = product.out[span.group], .accumulate = params.accumulate},
             {span.group, rows, cols.first}, sums);
}

template <typename T>
__global__ void __launch_bounds__(TileTeam::kBlockThreads, 1)
    multiply_groups(const __grid_constant__ Params params, const __grid_constant__ GroupWork work) {
  ptx::await_previous_kernel();
  work.for_each_tile([&](const GroupTile& tile) { compute_tile<T>(params, tile); });
}

}  // namespace

void run(void* stream, const GroupProduct& product) {
  const Params params{orient(product), product.factors, product.accumulate};
  const GroupWork work(product.groups, params.product.out.first, product.accumulate);
  dispatch_float(product.x.dtype, [&]<typename T>() {
    cuda::launch(multiply_groups<T>, work.launch_shape(), stream, params, work);
  });
}

}  // namespace turnout::gemm::portable
