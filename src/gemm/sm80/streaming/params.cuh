// The kernel's argument, and how it divides its work and its shared memory.
//
// A warp takes a *strip* of eight channels over the whole sum. Without gates, a channel has two neighbouring
// columns. A block's strips make a *tile*, and it takes a *run* of tiles that lie side by side.
#pragma once

#include "gemm/device/packed/columns.cuh"
#include "gemm/device/packed/lines.cuh"
#include "gemm/device/packed/scale_table.cuh"
#include "gemm/one_token.h"

namespace turnout::gemm::packed::streaming {

inline constexpr int kStripLines = 16;
inline constexpr int kTileRows = 32;
inline constexpr int kMostWarps = 16;  // of an SM, for their registers
inline constexpr int kMostStages = 4;
inline constexpr int kPlainStages = 8;  // whose steps take less time

// Where a block finds its weights and its rows.
enum class Source : uint8_t {
  kGroups,  // in the group table
  kSlot,    // one token's first product: the expert of one slot, and the token
  kSlots,   // its second: a slot and that slot's row for each warp, which all have the same columns
};

struct Params : Product {
  TokenSlots token;
  int64_t four_channel_bytes[2];  // of each half's codes
  int64_t tile_bytes[2];
  int64_t tile_bias_bytes;
  int32_t channel_outputs;  // columns of `out`
  int32_t code_bytes;       // of a line
  int32_t steps;
  int32_t whole_outputs;  // a strip that starts below this has all its lines, in aligned pieces and words
  int32_t whole_steps;    // whose scales can be copied with no thought of their ends
  int32_t tile_outputs;
  int32_t tile_cols;
  int32_t run_length;
  int32_t runs;
  int32_t pipeline_bytes;
  Source source;
  uint8_t code_unit;  // the bytes that can be copied at once: 16, 4 or 1
  uint8_t bits;       // of a weight. 16 are of the rows' type.
  bool scales_in_words;
  bool rows_in_chunks;  // of 16 bytes
  bool rounds_rows;
  bool stores_pairs;  // of the rows' type, and does nothing else
  bool follows;       // the kernel before it writes nothing that it reads, except x
};

// Weights that need no dequantizing, in place of a Codec.
template <typename T>
struct Plain : Sizes<16> {
  using Value = T;
  static constexpr bool kHasMantissas = false;
  static constexpr bool kHasOffset = false;
};

// A stage holds a step of each warp's strip, and then of each row.
using StripScales = ScaleTable<kStripLines, 4>;

struct StripMemory {
  uint4 codes[2][8][kPiecesPerStep];
  uint32_t columns[8][2][2];  // in a tile's last step: each line's bias, and then its global scale
  uint8_t scales[2][StripScales::kBytes];  // and zero points
};

// The padding is against bank conflicts.
TURNOUT_HOST_DEVICE constexpr int row_bytes(int bits) {
  return 16 * kStepBytes / bits + (bits == 16 ? 16 : 64);
}

TURNOUT_HOST_DEVICE constexpr int strip_bytes(int bits, bool zero_points) {
  return offsetof(StripMemory, scales) + (bits == 16 ? 0 : (zero_points ? 2 : 1) * StripScales::kBytes);
}

TURNOUT_HOST_DEVICE constexpr int stage_bytes(int bits, bool zero_points, int warps, int rows) {
  return round_up(warps * strip_bytes(bits, zero_points) + rows * row_bytes(bits), 128);
}

// Within a line of StripMemory::codes.
__device__ __forceinline__ uint32_t place_of_piece(uint32_t channel, uint32_t piece) {
  return (piece ^ (channel % 2 * 4 + channel / 2)) * kPieceBytes;
}

// Or ptxas would work it out again in every step.
template <typename T>
__device__ __forceinline__ T opaque(T value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

// A warp's share of a block's run.
struct Work {
  int group;  // negative for a dropped slot
  int first_row;
  int rows;  // none if the block has no work
  int first_output;
  int tiles;
};

__device__ __forceinline__ Line line_of(const Params& params, int first_output, int half, int channel) {
  return packed::line_of(params, half, first_output + channel * params.channel_outputs);
}

template <typename T>
void launch_kernel(void* stream, const Params& params, int64_t blocks, int warps);

}  // namespace turnout::gemm::packed::streaming
