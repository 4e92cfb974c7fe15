// Works out the kernel's argument and the shape of its launch.
#include <utility>

#include "cuda/device.h"
#include "dispatch/pieces.cuh"
#include "gemm/sm90/packed/backend.h"
#include "gemm/sm90/packed/codes.cuh"
#include "gemm/sm90/packed/pipeline.cuh"

namespace turnout::gemm::packed::sm90 {
namespace {

// Of shared memory, for a block that has an SM to itself and for one that shares it.
constexpr int kWholeBytes = 227 * 1024;
constexpr int kHalfBytes = 113 * 1024;
// This leaves more of L1 to the scales, which pass through it.
constexpr int kBytesBesideL1 = 195 * 1024;

int steps_of(const Problem& product) {
  return ceil_div(product.b.quantized->format.code_bytes(product.b.quantized->cols), kStepBytes);
}

// Taller tiles dequantize a large group's weights less often, but leave room for fewer stages.
int choose_tile_rows(const GroupTable& groups) {
  int tile_rows = kLowRows;
  while (tile_rows < min_of(groups.rows, kMostTileRows) &&
         int64_t{tile_rows} * groups.count < 2 * groups.likely_rows())
    tile_rows *= 2;
  return tile_rows;
}

int64_t likely_groups(const GroupTable& groups) {
  return min_of<int64_t>(groups.likely_rows(), groups.count);
}

// One SM dequantizes far less than the memory delivers, so tiles that would leave most SMs idle are halved.
int choose_channels(const Problem& product) {
  const int64_t tiles = likely_groups(product.groups) * ceil_div<int64_t>(product.product_width(), kLines);
  return 2 * tiles <= cuda::usable_sms() ? kChannels / 2 : kChannels;
}

// Drawing a tile takes longer than a short one does, so those are drawn in runs, as long as each block still
// gets several.
int choose_run_length(const Problem& product, const Params& params) {
  constexpr int64_t kStepsPerRun = 8;
  constexpr int64_t kLeastRuns = 8;
  const int64_t tiles = likely_groups(params.groups) * params.tile_cols;
  return static_cast<int>(max_of<int64_t>(
      min_of(kStepsPerRun / steps_of(product), tiles / (kLeastRuns * cuda::usable_sms())), 1));
}

// Every warp takes long to begin a tile, which a second block on the SM hides. But each tile then takes
// longer, and so does the kernel's end. So that is for many short tiles.
bool shares_sms(const Launch& launch, const Problem& first) {
  constexpr int kMostSteps = 3;
  const int64_t tiles = likely_groups(first.groups) * launch.products[0].tile_cols;
  return launch.tile_rows == kLowRows &&
         steps_of(first.next != nullptr ? *first.next : first) <= kMostSteps &&
         2 * tiles > 3 * cuda::usable_sms() && cuda::usable_sms() == cuda::current_device().sm_count;
}

void add_product(Launch& launch, const Problem& product) {
  const int index = launch.product_count++;
  const int channels = choose_channels(product);
  launch.products[index] = tiled(product, channels);
  const quant::QuantizedTensor* up = product.second.b.quantized;
  const MatrixStack codes = codes_in_pairs(*product.b.quantized);
  cuda::TensorMap(&maps)[2] = launch.maps[index];
  maps[0] = cuda::map_stack(codes, channels);
  maps[1] = up != nullptr ? cuda::map_stack(codes_in_pairs(*up), channels) : maps[0];
  launch.whole_lines[index] = cuda::has_whole_lines(codes);
  launch.run_lengths[index] = choose_run_length(product, launch.products[index]);
  launch.rounds_rows[index] = product.rounds_rows;
  launch.keeps_powers = !product.batch_invariant && !product.b.quantized->format.e5m2;
}

// `least_bytes` may keep other blocks off the SM.
void launch_blocks(void* stream, const Problem& product, Launch& launch, int64_t blocks, int shared_bytes,
                   int most_stages, int least_bytes = 0) {
  launch.first_stage = SharedMemory::bytes(launch.tile_rows);
  const auto bytes_of = bits_of(product.b) == 4 ? Stage<Sizes<4>>::bytes : Stage<Sizes<8>>::bytes;
  const bool has_zero_points = product.b.quantized->format.has_zero_points;
  launch.rows_offset = bytes_of(0, has_zero_points);
  launch.stage_bytes = bytes_of(launch.tile_rows, has_zero_points);
  launch.stages = min_of((shared_bytes - launch.first_stage) / launch.stage_bytes, most_stages);
  const int bytes = max_of(launch.first_stage + launch.stages * launch.stage_bytes, least_bytes);
  dispatch_half(product.a.dtype(), [&]<typename T>() { launch_kernel<T>(stream, launch, blocks, bytes); });
}

// The row warps need a stage each.
static_assert(SharedMemory::bytes(kMostTileRows) + kRowWarps * Stage<Sizes<4>>::bytes(kMostTileRows, true) <=
              kBytesBesideL1);
static_assert(SharedMemory::bytes(kLowRows) + kRowWarps * Stage<Sizes<4>>::bytes(kLowRows, true) <=
              kHalfBytes);

// The first product has up to two blocks on an SM, and the second one.
int token_run_length(const Problem& product, bool sums) {
  const int most_runs = clamp((sums ? 1 : 2) * cuda::usable_sms() / product.groups.rows, 1, kTokenCounters);
  return ceil_div(tile_cols_of(product, choose_channels(product)), most_runs);
}

bool takes_alone(const Problem& product) {
  const quant::QuantizedTensor* up = product.second.b.quantized;
  return is_packed(product) && fits_tiles(product) &&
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
  const GroupTable& groups = first.groups;
  Launch launch{.tile_rows = choose_tile_rows(groups)};
  int64_t tiles = 0;
  for (const Problem* product = &first; product != nullptr; product = product->next) {
    add_product(launch, *product);
    tiles += most_tiles(groups, groups.rows, launch.tile_rows) *
             launch.products[launch.product_count - 1].tile_cols;
  }
  const bool shares = shares_sms(launch, first);
  const int64_t blocks = min_of<int64_t>(tiles, (shares ? 2 : 1) * cuda::usable_sms());
  // Holding tiles hides the tile counter's latency behind short ones, but would leave some blocks none of a
  // few.
  launch.tiles_ahead = static_cast<int>(clamp<int64_t>(tiles / blocks, 2, kMaxTilesAhead));
  const bool has_many_scales = launch.products[0].halves[0].scales.scales.step_bytes >= 16;
  const bool has_largest_stages =
      launch.tile_rows == kMostTileRows && first.b.quantized->format.has_zero_points;
  const int own_bytes = has_many_scales && !has_largest_stages ? kBytesBesideL1 : kWholeBytes;
  launch_blocks(stream, first, launch, blocks, shares ? kHalfBytes : own_bytes, kMaxStages);
}

// Blocks with long runs would leave the work uneven, which the tile counter does not.
bool takes(const OneToken& token) {
  constexpr int kMostRunSteps = 16;
  const Problem& second = *token.product.next;
  if (token.product.groups.rows > kWarpSize || !takes_alone(token.product) || !takes_alone(second))
    return false;
  const int run_length = token_run_length(second, true);
  return token_run_length(token.product, false) == 1 &&
         (run_length == 1 || run_length * steps_of(second) <= kMostRunSteps) &&
         dispatch::has_words(second.out.matrix(), sizeof(uint4)) &&
         dispatch::has_words(token.out, sizeof(uint4));
}

// The blocks of both launches are resident at once. More stages would only delay the first. If that doubles
// up on some SMs, the second's blocks would pair up on the others, unless each asks for more than half.
void run(void* stream, const OneToken& token) {
  int least_bytes = 0;
  for (const Problem* product : {&token.product, token.product.next}) {
    const bool sums = product != &token.product;
    Launch launch{.tile_rows = kLowRows,
                  .tiles_ahead = kMaxTilesAhead,
                  .token = token.slots,
                  .arrivals = token.counters};
    add_product(launch, *product);
    Params& params = launch.products[0];
    if (sums) {
      launch.token_out = dispatch::in_words(token.out, sizeof(uint4));
    } else {
      params.x.gather = false;
      params.x.matrix.row_stride = 0;
    }
    launch.run_lengths[0] = token_run_length(*product, sums);
    launch.runs = ceil_div(params.tile_cols, launch.run_lengths[0]);
    const int blocks = product->groups.rows * launch.runs;
    launch_blocks(stream, *product, launch, blocks, kHalfBytes, kRowWarps, least_bytes);
    if (blocks > cuda::usable_sms()) least_bytes = kHalfBytes + 1024;
  }
}

}  // namespace turnout::gemm::packed::sm90
