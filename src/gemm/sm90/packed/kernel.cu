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
#include "gemm/sm90/packed/codes.cuh"
#include "gemm/sm90/packed/consumer.cuh"
#include "gemm/sm90/packed/epilogue.cuh"
#include "gemm/sm90/packed/row_loaders.cuh"
#include "gemm/sm90/packed/weight_loaders.cuh"

namespace turnout::gemm::packed::sm90 {
namespace {

constexpr int kConsumerRegisters = 176;
constexpr int kRowRegisters = 96;
constexpr int kOtherRegisters = 64;

template <typename T, typename Sizes>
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
    run_with_codec<Consumer, T, Sizes::kBits>(launch.products[0].format(), launch, warp);
  } else if (warp < kConsumerWarps + kRowWarps) {
    ptx::setmaxnreg_dec<kRowRegisters>();
    load_rows<Sizes>(launch, warp - kConsumerWarps);
  } else {
    ptx::setmaxnreg_dec<kOtherRegisters>();
    switch (warp % 4) {
      case 0: return draw_and_load_codes<Sizes>(launch);
      case 1: return load_scales<Sizes>(launch);
      default: return finish_tiles<T>(launch);
    }
  }
}

// Taller tiles dequantize a large group's weights less often, but leave room for fewer stages.
int choose_tile_rows(const GroupTable& groups) {
  int tile_rows = kMinTileRows;
  while (tile_rows < min_of(groups.rows, kMostTileRows) &&
         int64_t{tile_rows} * groups.count < 2 * groups.likely_rows())
    tile_rows *= 2;
  return tile_rows;
}

// One SM dequantizes far less than the memory delivers, so tiles that would leave most SMs idle are halved.
int choose_half_channels(const Problem& product) {
  const GroupTable& groups = product.groups;
  const int64_t tiles = min_of<int64_t>(groups.likely_rows(), groups.count) *
                        ceil_div<int64_t>(product.product_width(), kChannels);
  return 2 * tiles <= cuda::usable_sms() ? kHalfChannels / 2 : kHalfChannels;
}

// Drawing a tile takes longer than a short one does, so those are drawn in runs, as long as each block still
// gets several.
int choose_run_length(const Problem& product, const Params& params) {
  constexpr int64_t kStepsPerRun = 8;
  constexpr int64_t kLeastRuns = 8;
  const int64_t steps =
      ceil_div(product.b.quantized->format.code_bytes(product.b.quantized->cols), kStepBytes);
  const int64_t tiles = min_of<int64_t>(params.groups.likely_rows(), params.groups.count) * params.tile_cols;
  return static_cast<int>(
      max_of<int64_t>(min_of(kStepsPerRun / steps, tiles / (kLeastRuns * cuda::usable_sms())), 1));
}

template <typename T, typename Sizes>
void launch_blocks(void* stream, Launch& launch, int64_t blocks) {
  constexpr int kPipelineBytes = 227 * 1024 - sizeof(SharedMemory);
  static_assert(kPipelineBytes / sizeof(Stage<Sizes>) >= kRowWarps);
  launch.stage_bytes = Stage<Sizes>::bytes(launch.tile_rows);
  launch.stages = min_of(kPipelineBytes / launch.stage_bytes, kMaxStages);
  cuda::launch(stream_packed<T, Sizes>,
               {blocks, kWarps * kWarpSize, sizeof(SharedMemory) + launch.stages * launch.stage_bytes},
               stream, launch);
}

bool takes_alone(const Problem& product) {
  const quant::QuantizedTensor* up = product.second.b.quantized;
  return is_packed(product) && is_aligned(product) && have_tables(product) &&
         std::in_range<uint32_t>(product.a.matrix().row_stride) && is_loadable(*product.b.quantized) &&
         (up == nullptr || is_loadable(*up));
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
    const int half_channels = choose_half_channels(*product);
    maps[0] = cuda::map_stack(codes, half_channels);
    maps[1] = up != nullptr ? cuda::map_stack(codes_in_pairs(*up), half_channels) : maps[0];
    launch.whole_lines[launch.product_count] = cuda::has_whole_lines(codes);
    const Params& params = launch.products[launch.product_count] = describe(*product, half_channels);
    launch.run_lengths[launch.product_count] = choose_run_length(*product, params);
    launch.rounds_rows[launch.product_count] = product->rounds_rows;
    tiles += most_tiles(params, launch.tile_rows);
  }
  const int64_t blocks = min_of<int64_t>(tiles, cuda::usable_sms());
  // Holding tiles hides the tile counter's latency behind short ones, but would leave some blocks none of a
  // few.
  launch.tiles_ahead = static_cast<int>(clamp<int64_t>(tiles / blocks, 2, kMaxTilesAhead));
  const bool nibbles = quant::element_bits(first.b.quantized->format.family) == 4;
  dispatch_half(first.a.dtype(), [&]<typename T>() {
    (nibbles ? launch_blocks<T, Sizes<4>> : launch_blocks<T, Sizes<8>>)(stream, launch, blocks);
  });
}

}  // namespace turnout::gemm::packed::sm90
