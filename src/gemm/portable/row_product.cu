// out[r] = epilogue(x[r] w[g]). The weight's stride order
// and the epilogue are run-time choices, so there is one kernel for each type.
#include "cuda/ptx/grid.cuh"
#include "gemm/portable/backend.h"
#include "gemm/portable/epilogues.cuh"

namespace turnout::gemm::portable {
namespace {

struct WeightPanel {
  Matrix w;
  Lines cols;
};

// The weight columns for panel `index` of a tile, in the given part of the depth.
__device__ __forceinline__ WeightPanel weight_panel(const RowProduct& product, const RowTile& tile, int part,
                                                    int index) {
  const int64_t width = output_width(product);
  const bool paired = multiplies_pairs(product);
  const bool halves = paired && !product.activation.interleaved;
  const bool second = part == 1 || (halves && index == 1 && product.second_w);
  const int scale = paired && !halves ? 2 : 1;
  const int64_t first = scale * tile.first_col + (halves ? 0 : index * kPanelLines);
  const int64_t ups = halves && index == 1 && !second ? width : 0;
  return {(second ? product.second_w : product.w)[tile.group],
          {ups + first, static_cast<int>(scale * width - first)}};
}

template <typename T>
__device__ __forceinline__ void multiply_part(const RowProduct& product, const RowTile& tile, int part,
                                              WarpSums& sums) {
  const auto depth = static_cast<int>(product.w.first.rows);
  const SortedRows x{product.x.columns(int64_t{part} * depth, depth), product.gather, product.slots};
  LineLoader<T> left[2] = {{x, tile.rows}, {x, tile.rows.next_panel()}};
  const WeightPanel a = weight_panel(product, tile, part, 0);
  const WeightPanel b = weight_panel(product, tile, part, 1);
  if (a.w.row_stride < a.w.col_stride) {
    LineLoader<T> right[2] = {{{a.w.transposed()}, a.cols}, {{b.w.transposed()}, b.cols}};
    multiply_tile<T>(left, right, depth, tile.rows.count, sums);
  } else {
    DepthLoader<T> right[2] = {{{a.w}, a.cols, 0, depth}, {{b.w}, b.cols, 0, depth}};
    multiply_tile<T>(left, right, depth, tile.rows.count, sums);
  }
}

template <typename T>
__device__ __forceinline__ void compute_tile(const RowProduct& product, const RowTile& tile) {
  WarpSums sums;
  const int parts = product.epilogue == Epilogue::kStore && product.second_w ? 2 : 1;
#pragma unroll 1
  for (int part = 0; part < parts; ++part) multiply_part<T>(product, tile, part, sums);
  if (product.factors) apply_factors(product, tile, sums);
  if (product.epilogue == Epilogue::kStore) {
    store_tile({product.out, product.bias}, tile, sums);
  } else if (product.epilogue == Epilogue::kActivate) {
    activate_tile<T>(product, tile, sums);
  } else {
    differentiate_tile<T>(product, tile, sums);
  }
}

template <typename T>
__global__ void __launch_bounds__(TileTeam::kBlockThreads, 1)
    multiply_rows(const __grid_constant__ RowProduct product, const __grid_constant__ RowWork work) {
  ptx::await_previous_kernel();
  if (product.zero_fill) work.zero_other_rows(product.out);
  work.for_each_tile([&](const RowTile& tile) { compute_tile<T>(product, tile); });
}

}  // namespace

void run(void* stream, const RowProduct& product) {
  const RowWork work(product.groups, output_width(product), tile_width(product));
  dispatch_float(product.x.dtype, [&]<typename T>() {
    cuda::launch(multiply_rows<T>, work.launch_shape(), stream, product, work);
  });
}

}  // namespace turnout::gemm::portable
