// Works out the kernel's argument and the shape of its launch.
#include <utility>

#include "cuda/device.h"
#include "gemm/sm80/backend.h"
#include "gemm/sm80/streaming/params.cuh"

namespace turnout::gemm::packed::streaming {
namespace {

uint8_t code_unit(const Half (&halves)[2], int code_bytes) {
  int64_t bits = 0;
  for (const Half& half : halves)
    bits |= reinterpret_cast<intptr_t>(half.codes) | half.group_bytes | half.line_bytes;
  if ((bits | code_bytes) % kPieceBytes == 0) return kPieceBytes;
  return bits % 4 == 0 ? 4 : 1;
}

Params params_of(const Problem& product) {
  const Matrix& x = product.a.matrix();
  const Matrix& out = product.out.matrix();
  Params params{describe(product, 1)};
  params.bits = static_cast<uint8_t>(bits_of(product.b));
  params.channel_outputs = product.multiplies_pairs() ? 1 : 2;
  params.code_bytes = static_cast<int32_t>(ceil_div<int64_t>(x.cols * params.bits, 8));
  params.whole_steps = params.steps = ceil_div(params.code_bytes, kStepBytes);
  params.code_unit = code_unit(params.halves, params.code_bytes);
  params.scales_in_words = have_tables(product, StripScales::kWords);
  params.rows_in_chunks = x.rows_aligned() && x.cols % 8 == 0 && std::in_range<uint32_t>(2 * x.row_stride);
  params.rounds_rows = product.rounds_rows;
  params.stores_pairs = product.only_stores() && !product.adapter && out.dtype == x.dtype &&
                        out.rows_aligned(4) && out.cols % 2 == 0;
  if (params.code_unit == kPieceBytes && params.scales_in_words)
    params.whole_outputs = static_cast<int32_t>(out.cols) - 8 * params.channel_outputs + 1;
  for (int i = 0; i < 2; ++i) {
    const Half& half = params.halves[i];
    params.four_channel_bytes[i] = 4 * params.channel_outputs * params.lines_per_output * half.line_bytes;
    for (const Places& places : {half.scales.scales, half.scales.zero_points}) {
      if (places.size > 0) params.whole_steps = min_of(params.whole_steps, places.steps_in_line);
    }
  }
  return params;
}

// The tiles of rows.
struct Items {
  int64_t most;
  int64_t likely;
  int most_rows;
};

Items items_of(const Params& params) {
  const GroupTable& groups = params.groups;
  if (params.source == Source::kSlot) return {groups.rows, groups.rows, 1};
  if (params.source == Source::kSlots) return {1, 1, groups.rows};
  return {most_tiles(groups, groups.rows, kTileRows), most_tiles(groups, groups.likely_rows(), kTileRows),
          min_of(groups.rows, kTileRows)};
}

// More warps share more rows, and a card with little shared memory holds only one block. Few tiles are spread
// over more SMs.
int choose_warps(const Params& params, const Items& items, int64_t strips) {
  if (params.source == Source::kSlots) return params.groups.rows;
  const cuda::DeviceInfo& device = cuda::current_device();
  const bool has_many_rows = params.groups.likely_rows() > int64_t{8} * params.groups.count;
  int warps = has_many_rows || device.max_shared_bytes < 128 * 1024 ? 8 : 4;
  while (warps > 2 && 2 * items.likely * ceil_div<int64_t>(strips, warps) <= device.sm_count) warps /= 2;
  return warps;
}

// `places` is how many blocks the card holds at once. Short tiles make long runs, as long as those come in
// several waves. One token's sums are to start all at once, beside its first product.
int64_t choose_run_length(const Params& params, const Items& items, int64_t places) {
  constexpr int64_t kStepsPerRun = 12;
  constexpr int64_t kLeastWaves = 3;
  const bool globals_change =
      params.halves[0].scales.globals.cols > 1 || params.halves[1].scales.globals.cols > 1;
  if (globals_change) return 1;
  const int64_t tiles = items.likely * params.tile_cols;
  if (params.source == Source::kSlots)
    return ceil_div(tiles, max_of<int64_t>(places / 2, cuda::current_device().sm_count));
  return max_of<int64_t>(min_of(kStepsPerRun / params.steps, tiles / (kLeastWaves * places)), 1);
}

// Few blocks leave half of an SM to the kernel before or after them.
int choose_pipeline_bytes(const Params& params, const Items& items, int warps) {
  constexpr int kReservedBytes = 2048;  // for each block, by the card and by the kernel
  const cuda::DeviceInfo& device = cuda::current_device();
  const int64_t resident =
      min_of<int64_t>(2 * ceil_div<int64_t>(items.likely * params.runs, device.sm_count), kMostWarps / warps);
  const bool plain = params.bits == 16;
  const int stage = stage_bytes(params.bits, params.format().family == Family::kInt4, warps,
                                plain ? warps : items.most_rows);
  const int stages = min_of(params.run_length * params.steps + 2, plain ? kPlainStages : kMostStages);
  return static_cast<int>(clamp<int64_t>((device.max_shared_bytes + 1024) / resident - kReservedBytes,
                                         2 * stage, stages * stage));
}

void launch(void* stream, const Problem& product, Params params) {
  const Items items = items_of(params);
  const int64_t strips = ceil_div<int64_t>(params.out.cols, 8 * params.channel_outputs);
  const int warps = choose_warps(params, items, strips);
  const int tile_strips = params.source == Source::kSlots ? 1 : warps;
  params.tile_cols = static_cast<int32_t>(ceil_div<int64_t>(strips, tile_strips));
  params.tile_outputs = 8 * params.channel_outputs * tile_strips;
  const int tile_lines = params.tile_outputs * params.lines_per_output;
  for (int i = 0; i < 2; ++i) params.tile_bytes[i] = tile_lines * params.halves[i].line_bytes;
  const Matrix& bias = params.epilogue.bias;
  params.tile_bias_bytes = tile_lines * bias.col_stride * size_of(bias.dtype);

  const int64_t places = int64_t{cuda::current_device().sm_count} * (kMostWarps / warps);
  params.runs =
      static_cast<int32_t>(ceil_div(int64_t{params.tile_cols}, choose_run_length(params, items, places)));
  params.run_length = ceil_div(params.tile_cols, params.runs);
  params.pipeline_bytes = choose_pipeline_bytes(params, items, warps);
  dispatch_half(product.a.dtype(),
                [&]<typename T>() { launch_kernel<T>(stream, params, items.most * params.runs, warps); });
}

}  // namespace
}  // namespace turnout::gemm::packed::streaming

namespace turnout::gemm::sm80 {

using namespace packed::streaming;

void run_streaming(void* stream, const Problem& product, bool follows) {
  Params params = params_of(product);
  params.follows = follows && !product.epilogue.zero_fill;
  launch(stream, product, params);
}

void run_one_token(void* stream, const OneToken& token) {
  Params first = params_of(token.product);
  first.token = token.slots;
  first.source = Source::kSlot;
  launch(stream, token.product, first);
  Params second = params_of(*token.product.next);
  second.token = token.slots;
  second.source = Source::kSlots;
  second.out = token.out;
  second.stores_pairs = false;
  second.follows = true;
  launch(stream, *token.product.next, second);
}

}  // namespace turnout::gemm::sm80
