// out[g] = factors[g] * (left[rows of g]^T right[rows of g]). One team sums a tile over all the rows of its
// group.
#include "cuda/ptx/grid.cuh"
#include "gemm/sm80/backend.h"
#include "gemm/sm80/epilogues.cuh"

namespace turnout::gemm::sm80 {
namespace {

template <typename T>
__device__ __forceinline__ void compute_tile(const Problem& product, const GroupTile& tile) {
  const SortedRows a = sorted_rows(product, product.a);
  const SortedRows b = sorted_rows(product, product.b);
  const auto [span, rows, cols] = tile;
  DepthLoader<T> left[2] = {{a, rows, span.begin, span.rows}, {a, rows.next_panel(), span.begin, span.rows}};
  DepthLoader<T> right[2] = {{b, cols, span.begin, span.rows}, {b, cols.next_panel(), span.begin, span.rows}};
  WarpAccumulators accumulators;
  multiply_tile<T>(left, right, span.rows, rows.count, product.allow_tf32, accumulators);
  if (product.b.scales && span.rows > 0) {
    const float factor = column_factor(product, span.group, 0);
    accumulators.scale_columns([&](int /*col*/) { return factor; });
  }
  store_tile({.out = product.out.data[span.group], .accumulate = product.epilogue.accumulate},
             {span.group, rows, cols.first}, accumulators);
}

template <typename T>
__global__ void __launch_bounds__(TileTeam::kBlockThreads, 1)
    multiply_groups(const __grid_constant__ Problem product, const __grid_constant__ GroupWork work) {
  ptx::await_previous_kernel();
  work.for_each_tile([&](const GroupTile& tile) { compute_tile<T>(product, tile); });
}

}  // namespace

void run_wgrad(void* stream, const Problem& given) {
  const Problem product = oriented(given);
  const GroupWork work(product.groups, product.out.matrix(), product.epilogue.accumulate);
  dispatch_float(product.a.dtype(), [&]<typename T>() {
    cuda::launch(multiply_groups<T>, work.launch_shape(), stream, product, work);
  });
}

}  // namespace turnout::gemm::sm80
