// The scaled products. One team sums a tile over its whole depth.
#include "cuda/ptx/grid.cuh"
#include "gemm/sm80/backend.h"
#include "gemm/sm80/epilogues.cuh"
#include "gemm/sm80/scaled_tile.cuh"

namespace turnout::gemm::sm80 {
namespace {

template <typename Code>
__global__ void __launch_bounds__(TileTeam::kBlockThreads, 1)
    multiply_scaled_rows(const __grid_constant__ Problem product, const __grid_constant__ RowWork work) {
  ptx::await_previous_kernel();
  if (product.epilogue.zero_fill) work.zero_other_rows(product.out.matrix());
  work.for_each_tile([&](const RowTile& tile) {
    const Lines cols{tile.first_col, static_cast<int>(product.out.matrix().cols - tile.first_col)};
    WarpAccumulators accumulators;
    multiply_scaled_tile<Code>(scaled_lines(product.a, tile.group, false), tile.rows,
                               scaled_lines(product.b, tile.group, true), cols, 0,
                               static_cast<int32_t>(product.a.matrix().cols), accumulators);
    store_tile({product.out.matrix(), product.epilogue.bias, product.epilogue.accumulate}, tile,
               accumulators);
  });
}

__global__ void __launch_bounds__(TileTeam::kBlockThreads, 1)
    multiply_scaled_groups(const __grid_constant__ Problem product, const __grid_constant__ GroupWork work) {
  ptx::await_previous_kernel();
  work.for_each_tile([&](const GroupTile& tile) {
    const int32_t group = tile.span.group;
    const int32_t begin = tile.span.rows > 0 ? kScaleBlock * product.first_blocks[group] : 0;
    WarpAccumulators accumulators;
    multiply_scaled_tile<uint8_t>(scaled_lines(product.a, group, true), tile.rows,
                                  scaled_lines(product.b, group, true), tile.cols, begin,
                                  begin + tile.span.rows, accumulators);
    store_tile({.out = product.out.data[group], .accumulate = product.epilogue.accumulate},
               {group, tile.rows, tile.cols.first}, accumulators);
  });
}

}  // namespace

void run_scaled(void* stream, const Problem& product) {
  if (product.kind == Kind::kWgrad) {
    const Problem wgrad = oriented(product);
    const GroupWork work(product.groups, wgrad.out.matrix(), product.epilogue.accumulate);
    return cuda::launch(multiply_scaled_groups, work.launch_shape(), stream, wgrad, work);
  }
  const RowWork work(product.groups, product.output_width(), kTileSide);
  cuda::launch(
      size_of(product.a.dtype()) == 1 ? multiply_scaled_rows<uint8_t> : multiply_scaled_rows<uint16_t>,
      work.launch_shape(), stream, product, work);
}

}  // namespace turnout::gemm::sm80
