// out[r] = epilogue(x[r] w[g]). The weight's stride order
// and the epilogue are run-time choices, so there is one kernel for each type.
#include "cuda/ptx/grid.cuh"
#include "gemm/sm80/backend.h"
#include "gemm/sm80/epilogues.cuh"

namespace turnout::gemm::sm80 {
namespace {

struct WeightPanel {
  Matrix w;
  Lines cols;
};

// The weight columns for panel `index` of a tile, in the given part of the depth.
__device__ __forceinline__ WeightPanel weight_panel(const Problem& product, const RowTile& tile, int part,
                                                    int index) {
  const int64_t width = product.output_width();
  const bool paired = product.multiplies_pairs();
  const bool halves = paired && !product.epilogue.activation.interleaved;
  const bool of_up_weight = halves && index == 1 && product.second.b && !product.adds_second();
  const int scale = paired && !halves ? 2 : 1;
  const int64_t first = scale * tile.first_col + (halves ? 0 : index * kPanelLines);
  const int64_t ups = halves && index == 1 && !of_up_weight ? width : 0;
  return {(part == 1 || of_up_weight ? product.second.b : product.b).data[tile.group],
          {ups + first, static_cast<int>(scale * width - first)}};
}

template <typename T>
__device__ __forceinline__ void multiply_part(const Problem& product, const RowTile& tile, int part,
                                              WarpAccumulators& accumulators) {
  const SortedRows x = segment_rows(product, part == 1);
  const auto depth = static_cast<int>(x.matrix.cols);
  LineLoader<T> left[2] = {{x, tile.rows}, {x, tile.rows.next_panel()}};
  const WeightPanel a = weight_panel(product, tile, part, 0);
  const WeightPanel b = weight_panel(product, tile, part, 1);
  if (a.w.row_stride < a.w.col_stride) {
    LineLoader<T> right[2] = {{{a.w.transposed()}, a.cols}, {{b.w.transposed()}, b.cols}};
    multiply_tile<T>(left, right, depth, tile.rows.count, product.allow_tf32, accumulators);
  } else {
    DepthLoader<T> right[2] = {{{a.w}, a.cols, 0, depth}, {{b.w}, b.cols, 0, depth}};
    multiply_tile<T>(left, right, depth, tile.rows.count, product.allow_tf32, accumulators);
  }
}

template <typename T>
__device__ __forceinline__ void compute_tile(const Problem& product, const RowTile& tile) {
  WarpAccumulators accumulators;
  const int parts = product.adds_second() ? 2 : 1;
#pragma unroll 1
  for (int part = 0; part < parts; ++part) multiply_part<T>(product, tile, part, accumulators);
  if (product.b.scales) apply_factors(product, tile, accumulators);
  if (product.weighs_results()) {
    weigh_tile<T>(product, tile, accumulators);
  } else if (product.epilogue.finish == Finish::kStore) {
    store_tile({product.out.matrix(), product.epilogue.bias}, tile, accumulators);
  } else if (product.epilogue.finish == Finish::kActivate) {
    activate_tile<T>(product, tile, accumulators);
  } else {
    differentiate_tile<T>(product, tile, accumulators);
  }
}

template <typename T>
__global__ void __launch_bounds__(TileTeam::kBlockThreads, 1)
    multiply_rows(const __grid_constant__ Problem product, const __grid_constant__ RowWork work) {
  ptx::await_previous_kernel();
  if (product.epilogue.zero_fill) work.zero_other_rows(product.out.matrix());
  work.for_each_tile([&](const RowTile& tile) { compute_tile<T>(product, tile); });
}

}  // namespace

void run_fprop_or_dgrad(void* stream, const Problem& product) {
  const RowWork work(product.groups, product.output_width(), tile_width(product));
  dispatch_float(product.a.dtype(), [&]<typename T>() {
    cuda::launch(multiply_rows<T>, work.launch_shape(), stream, product, work);
  });
}

}  // namespace turnout::gemm::sm80
