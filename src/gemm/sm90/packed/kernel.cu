// The packed product on Hopper: persistent, with one block on each SM, and computed transposed as the
// portable one is. It can run a product's `next` too, as gemm/sm90/chain.cuh does for plain weights.
//
//   warps 0-7    dequantize and multiply                               consumer.cuh
//   warps 8-11   copy the rows of x                               row_loaders.cuh
//   warp 12      draws tiles, and loads their codes by TMA        weight_loaders.cuh
//   warp 13      loads their scales
//   warps 14-15  run the epilogue                                 epilogue.cuh
#include <utility>

#include "cuda/device.h"
#include "cuda/launch.h"
#include "gemm/sm90/packed/backend.h"
#include "gemm/sm90/packed/consumer.cuh"
#include "gemm/sm90/packed/epilogue.cuh"
#include "gemm/sm90/packed/row_loaders.cuh"
#include "gemm/sm90/packed/weight_loaders.cuh"

namespace turnout::gemm::packed::sm90 {
namespace {

constexpr int kConsumerRegisters = 176;
constexpr int kRowRegisters = 96;
constexpr int kOtherRegisters = 64;

template <typename Format>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1) stream_packed(const __grid_constant__ Launch launch) {
  const int warp = uniform(warp_index());
  if (warp == 0) initialize_barriers();
  if (warp == 1 && lane_index() < 2 * launch.product_count)
    ptx::prefetch_tensormap(launch.maps[lane_index() / 2][lane_index() % 2]);
  __syncthreads();
  ptx::await_previous_kernel();

  if (warp < kConsumerWarps) {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    zero_other_rows(launch.products[0], kConsumerWarps * kWarpSize);
    Consumer<Format>(launch, warp).run();
  } else if (warp < kConsumerWarps + kRowWarps) {
    ptx::setmaxnreg_dec<kRowRegisters>();
    load_rows<Format>(launch, warp - kConsumerWarps);
  } else {
    ptx::setmaxnreg_dec<kOtherRegisters>();
    switch (warp % 4) {
      case 0: return draw_and_load_codes<Format>(launch);
      case 1: return load_scales<Format>(launch);
      default: return finish_tiles<Format>(launch);
    }
  }
}

// To a tensor map, two bytes of codes are one element.
MatrixStack codes_in_pairs(const quant::QuantizedTensor& weight) {
  const MatrixStack& codes = weight.row.codes;
  const Matrix first{codes.first.data,           weight.rows, weight.format.code_bytes(weight.cols) / 2,
                     codes.first.row_stride / 2, 1,           DType::kBFloat16};
  return {first, weight.parts, codes.stride / 2};
}

// Taller tiles dequantize a large group's weights less often, but leave room for fewer stages.
int choose_tile_rows(const GroupTable& groups) {
  int tile_rows = kMinTileRows;
  while (tile_rows < min_of(groups.rows, kMaxTileRows) &&
         int64_t{tile_rows} * groups.count < 2 * groups.likely_rows())
    tile_rows *= 2;
  return tile_rows;
}

bool takes_alone(const Problem& product) {
  const quant::QuantizedTensor* up = product.second.b.quantized;
  return is_packed(product) && is_aligned(product) &&
         std::in_range<uint32_t>(product.a.matrix().row_stride) &&
         cuda::is_mappable(codes_in_pairs(*product.b.quantized)) &&
         (up == nullptr || cuda::is_mappable(codes_in_pairs(*up)));
}

}  // namespace

bool takes(const Problem& product) {
  const Problem* next = product.next;
  return takes_alone(product) &&
         (next == nullptr || (can_overlap_next(product) && takes_alone(*next) &&
                              product.b.quantized->format == next->b.quantized->format));
}

void run(void* stream, const Problem& first) {
  Launch launch{.tile_rows = choose_tile_rows(first.groups)};
  int64_t tiles = 0;
  for (const Problem* product = &first; product != nullptr; product = product->next, ++launch.product_count) {
    const quant::QuantizedTensor* up = product->second.b.quantized;
    const MatrixStack codes = codes_in_pairs(*product->b.quantized);
    cuda::TensorMap(&maps)[2] = launch.maps[launch.product_count];
    maps[0] = cuda::map_stack(codes);
    maps[1] = up != nullptr ? cuda::map_stack(codes_in_pairs(*up)) : maps[0];
    launch.whole_lines[launch.product_count] = cuda::has_whole_lines(codes);
    tiles += most_tiles(launch.products[launch.product_count] = describe(*product), launch.tile_rows);
  }
  const int64_t blocks = min_of<int64_t>(tiles, cuda::usable_sms());
  // Holding tiles hides the tile counter's latency behind short ones, but would leave some blocks none of a
  // few.
  launch.tiles_ahead = tiles > kMaxTilesAhead * blocks ? kMaxTilesAhead : 2;
  dispatch_codec(launch.products[0].weights[0].format, [&]<typename Format>() {
    launch.stage_bytes = Stage<Format>::bytes(launch.tile_rows);
    constexpr int kPipelineBytes = 227 * 1024 - sizeof(SharedMemory);
    static_assert(kPipelineBytes / sizeof(Stage<Format>) >= kRowWarps);
    launch.stages = min_of(kPipelineBytes / launch.stage_bytes, kMaxStages);
    cuda::launch(stream_packed<Format>,
                 {blocks, kWarps * kWarpSize, sizeof(SharedMemory) + launch.stages * launch.stage_bytes},
                 stream, launch);
  });
}

}  // namespace turnout::gemm::packed::sm90
