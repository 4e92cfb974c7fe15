// A tile of the packed kernels for few rows: up to 64 rows of a group by 128 *channels*. A channel is a
// column of the product, and so a *line* of a weight. With a gated activation, 64 gates are followed by their
// ups.
#pragma once

#include "gemm/device/packed/columns.cuh"
#include "gemm/device/packed/scale_table.cuh"
#include "gemm/device/scheduler.cuh"
#include "gemm/operands.h"

namespace turnout::gemm::packed {

inline constexpr int kChannels = 128;
inline constexpr int kHalfChannels = kChannels / 2;
inline constexpr int kMaxTileRows = 64;

template <int kBits>
using StepScales = ScaleTable<kChannels, 16 / kBits>;

// One half of the channels. The host works this out, since short tiles leave no time to.
struct Half {
  int32_t first_output;  // among a tile's
  int32_t first_column;  // of p, for output 0
  int32_t first_line;    // for output 0
  MatrixStack codes;
  WeightScales scales;
};

struct Params {
  GroupTable groups;
  SortedRows x;
  Matrix out;
  Epilogue epilogue;
  Segment adapter;
  Half halves[2];
  int32_t half_channels;     // that are used: kHalfChannels, or half as many
  int32_t tile_outputs;      // columns of `out`
  int32_t lines_per_output;  // two if gates and ups are interleaved
  int32_t tile_cols;
  bool aligned;  // or else the loader copies byte by byte

  __device__ __forceinline__ const quant::Format& format() const { return halves[0].scales.format; }
  __device__ __forceinline__ int depth() const { return static_cast<int>(x.matrix.cols); }
};

// For a product that is_packed().
Params describe(const Problem& product, int half_channels = kHalfChannels);
// Whether the rows and the codes can be copied in pieces of 16 bytes.
bool is_aligned(const Problem& product);
// Whether their scales can be copied to StepScales in words.
bool have_tables(const Problem& product);

struct Tile {
  int group;
  int first_row;
  int rows;
  int col;
};

struct Line {
  int index;
  int column;   // of p
  int output;   // the column of `out`
  bool exists;  // if not, it repeats one that does
};

// A product's work, for a GroupWalk.
struct TileGrid {
  const GroupTable& groups;
  int tile_rows;
  int tile_cols;

  __device__ __forceinline__ GroupSpan span_at(int index) const {
    return index < groups.count ? groups.spans[index] : GroupSpan{};
  }
  __device__ __forceinline__ int count_items(const GroupSpan& span) const {
    return ceil_div(span.rows, tile_rows) * tile_cols;
  }
  __device__ __forceinline__ bool ends_with(int /*index*/, int rows) const { return rows == 0; }

  __device__ __forceinline__ Tile tile_of(const GroupItem& item) const {
    const int skipped = item.index / tile_cols * tile_rows;
    return {item.span.group, item.span.begin + skipped, min(item.span.rows - skipped, tile_rows),
            item.index % tile_cols};
  }
};

// The most tiles that any sizes of the groups could give.
inline int64_t most_tiles(const Params& params, int tile_rows) {
  const GroupTable& groups = params.groups;
  const int64_t most_unused_rows = int64_t{tile_rows - 1} * min_of(groups.count, groups.rows);
  return max_of<int64_t>((groups.rows + most_unused_rows) / tile_rows, 1) * params.tile_cols;
}

// `channel` counts within the half.
__device__ __forceinline__ Line line_of(const Params& params, const Tile& tile, int half, int channel) {
  const Half& own = params.halves[half];
  const int wanted = tile.col * params.tile_outputs + own.first_output + channel;
  const int output = min(wanted, static_cast<int>(params.out.cols) - 1);
  const int offset = output * params.lines_per_output;
  return {own.first_line + offset, own.first_column + offset, output,
          wanted == output && channel < params.half_channels};
}

template <typename Format>
using ChannelScales = ScaleReader<Format, StepScales<Format::kBits>, Format::kStepElements>;

template <typename Format>
__device__ __forceinline__ ChannelScales<Format> scales_of(const Params& params, const Tile& tile, int half,
                                                           int channel, bool aligned) {
  return {params.halves[half].scales, tile.group, line_of(params, tile, half, channel).index,
          half * kHalfChannels + channel, aligned};
}

template <typename Format>
__device__ __forceinline__ Column column_of(const Params& params, const Tile& tile, int half, int channel,
                                            const Mantissa& mantissa) {
  const Line line = line_of(params, tile, half, channel);
  const WeightScales& weight = params.halves[half].scales;
  StoredColumn<Format> stored;
  stored.load_bias(params.epilogue.bias, tile.group, line.column, true);
  stored.load_global(weight, tile.group, line.index, true);
  return {line.column, stored.factor(weight) * mantissa.value(), stored.bias(params.epilogue.bias)};
}

}  // namespace turnout::gemm::packed
