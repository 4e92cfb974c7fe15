// The scaled products. One team sums a tile over its whole depth.
#include "cuda/ptx/grid.cuh"
#include "gemm/portable/backend.h"
#include "gemm/portable/epilogues.cuh"
#include "gemm/portable/scaled_tile.cuh"

namespace turnout::gemm::portable {
namespace {

template <typename Code>
__global__ void __launch_bounds__(TileTeam::kBlockThreads, 1)
    multiply_scaled_rows(const __grid_constant__ ScaledRowProduct product,
                         const __grid_constant__ RowWork work) {
  ptx::await_previous_kernel();
  if (product.zero_fill) work.zero_other_rows(product.out);
  work.for_each_tile([&](const RowTile& tile) {
    const Lines cols{tile.first_col, static_cast<int>(product.out.cols - tile.first_col)};
    WarpSums sums;
    multiply_scaled_tile<Code>(with_scales(product.x, product.x_scales, tile.group), tile.rows,
                               with_scales(product.w[tile.group].transposed(), product.w_scales, tile.group),
                               cols, 0, static_cast<int32_t>(product.x.cols), sums);
    store_tile({product.out, product.bias, product.accumulate}, tile, sums);
  });
}

__global__ void __launch_bounds__(TileTeam::kBlockThreads, 1)
    multiply_scaled_groups(const __grid_constant__ ScaledGroupProduct product,
                           const __grid_constant__ GroupWork work) {
  ptx::await_previous_kernel();
  work.for_each_tile([&](const GroupTile& tile) {
    const int32_t group = tile.span.group;
    const int32_t begin = tile.span.rows > 0 ? kScaleBlock * product.first_blocks[group] : 0;
    WarpSums sums;
    multiply_scaled_tile<uint8_t>(with_scales(product.x, product.x_scales, group), tile.rows,
                                  with_scales(product.y, product.y_scales, group), tile.cols, begin,
                                  begin + tile.span.rows, sums);
    store_tile({.out = product.out[group], .accumulate = product.accumulate},
               {group, tile.rows, tile.cols.first}, sums);
  });
}

}  // namespace

void run(void* stream, const ScaledRowProduct& product) {
  const RowWork work(product.groups, product.out.cols, kTileSide);
  cuda::launch(size_of(product.x.dtype) == 1 ? multiply_scaled_rows<uint8_t> : multiply_scaled_rows<uint16_t>,
               work.launch_shape(), stream, product, work);
}

void run(void* stream, const ScaledGroupProduct& product) {
  const ScaledGroupProduct oriented = orient(product);
  const GroupWork work(product.groups, oriented.out.first, product.accumulate);
  cuda::launch(multiply_scaled_groups, work.launch_shape(), stream, oriented, work);
}

}  // namespace turnout::gemm::portable
