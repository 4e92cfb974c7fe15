// A tile of the kernels for few rows that share their epilogue: up to 64 rows of a group by 64 channels,
// which have 128 lines.
#pragma once

#include "gemm/device/packed/columns.cuh"
#include "gemm/device/packed/lines.cuh"
#include "gemm/device/packed/scale_table.cuh"
#include "gemm/device/scheduler.cuh"

namespace turnout::gemm::packed {

inline constexpr int kChannels = 64;
inline constexpr int kLines = 2 * kChannels;

template <int kBits>
using StepScales = ScaleTable<kLines, 16 / kBits>;

struct Params : Product {
  int32_t channels;      // that are used: kChannels, or half as many
  int32_t tile_outputs;  // columns of `out`
  int32_t tile_cols;
};

inline int32_t tile_outputs_of(const Problem& product, int channels) {
  return product.multiplies_pairs() ? channels : 2 * channels;
}

inline int32_t tile_cols_of(const Problem& product, int channels) {
  return static_cast<int32_t>(ceil_div<int64_t>(product.output_width(), tile_outputs_of(product, channels)));
}

// For a product that is_packed().
inline Params tiled(const Problem& product, int channels = kChannels) {
  return {describe(product, channels), channels, tile_outputs_of(product, channels),
          tile_cols_of(product, channels)};
}

// Whether its rows, codes and scales can be copied as they lie.
inline bool fits_tiles(const Problem& product) {
  return is_aligned(product) && have_tables(product, 16 / bits_of(product.b));
}

struct Tile {
  int group;
  int first_row;
  int rows;
  int col;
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

__device__ __forceinline__ Line line_of(const Params& params, const Tile& tile, int half, int channel) {
  Line line = line_of(params, half, tile.col * params.tile_outputs + channel);
  line.exists &= channel < params.channels;
  return line;
}

template <typename Format>
using ChannelScales = ScaleReader<Format, StepScales<Format::kBits>, Format::kStepElements>;

template <typename Format>
__device__ __forceinline__ ChannelScales<Format> scales_of(const Params& params, const Tile& tile, int half,
                                                           int channel) {
  return {params.halves[half].scales, tile.group, line_of(params, tile, half, channel).index,
          half * kChannels + channel};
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
