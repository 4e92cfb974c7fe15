// The CPU backend: threads take tiles, and convert each to float32 with its lines as rows.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <vector>

#include "core/parallel.h"
#include "quant/encoder.h"
#include "quant/round.h"
#include "quant/squares.h"
#include "quant/weight_encoder.h"

namespace turnout::quant {
namespace {

constexpr int64_t kTilesPerTask = 4;

using Lines = std::array<std::array<Run, kRunsPerTile>, kTileSide>;
using RunAmaxes = std::array<std::array<float, kRunsPerTile>, kTileSide>;

// Calls body(band, tile), for the tiles of unused bands too.
template <typename Body>
void for_each_tile(const QuantizedTensor& tensor, Body&& body) {
  parallel_for(tensor.tiles(), kTilesPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const auto band = static_cast<int>(index / tensor.tiles_per_band());
      const auto tile_in_band = static_cast<int>(index % tensor.tiles_per_band());
      body(band, QuantizedTensor::tile_of(tensor.part_of(band), band, tile_in_band));
    }
  });
}

void prepare(const QuantizedTensor& out) {
  for (const bool columnwise : {false, true}) {
    for (int part = 0; part < out.parts; ++part) reset_part(out, part, columnwise);
    for (int band = 0; out.is_split && band < out.bands; ++band) {
      for_each_gap(out, out.part_of(band), band, columnwise,
                   [](uint8_t* bytes, int64_t count) { std::fill_n(bytes, count, 0); });
    }
  }
}

// What lies outside `from` is zero.
template <typename T>
TURNOUT_CPU_CLONES void load_lines(const Matrix& from, Lines& to) {
  for (int line = 0; line < kTileSide; ++line) {
    std::array<float, kTileSide> values{};
    if (line < from.rows) {
      const T* source = from.at<T>(line);
      if (from.col_stride == 1) {
        for (int64_t i = 0; i < from.cols; ++i) values[i] = to_float(source[i]);
      } else {
        for (int64_t i = 0; i < from.cols; ++i) values[i] = to_float(source[i * from.col_stride]);
      }
    }
    std::memcpy(to[line].data(), values.data(), sizeof(values));
  }
}

// One copy's view of a tile, after any transform, and the amax of each run.
struct LoadedTile {
  Lines lines;
  RunAmaxes amaxes;

  float amax_over(int first_line, int line_count, int first_run, int run_count) const {
    float amax = 0;
    for (int line = first_line; line < first_line + line_count; ++line) {
      for (int run = first_run; run < first_run + run_count; ++run) amax = std::max(amax, amaxes[line][run]);
    }
    return amax;
  }
};

TURNOUT_CPU_CLONES void transform_and_measure(LoadedTile& tile, bool hadamard, bool is_unsigned) {
  for (int line = 0; line < kTileSide; ++line) {
    for (int run = 0; run < kRunsPerTile; ++run) {
      if (hadamard) rounded_hadamard_transform(tile.lines[line][run], is_unsigned);
      tile.amaxes[line][run] = amax_of(tile.lines[line][run]);
    }
  }
}

// A copy of the tile's rows, in `buffer`.
Matrix gather(const QuantizeJob& job, const Tile& tile, int cols, std::vector<float>& buffer) {
  buffer.resize(size_t{kTileSide} * kTileSide);
  const Matrix copy = Matrix::packed(buffer.data(), job.x.first.dtype, tile.rows(), cols);
  dispatch_float(copy.dtype, [&]<typename T>() {
    for (int row = 0; row < copy.rows; ++row) {
      const T* source = job.x.first.at<T>(job.source_row(tile.part.first_row + tile.row + row), tile.col);
      for (int col = 0; col < cols; ++col)
        store_aligned(copy.at<T>(row, col), source[col * job.x.first.col_stride]);
    }
  });
  return copy;
}

std::unique_ptr<LoadedTile> load(const QuantizeJob& job, const Tile& tile, bool columnwise) {
  const int cols = std::min(job.out.cols - tile.col, kTileSide);
  std::vector<float> buffer;
  const Matrix x = job.order != nullptr ? gather(job, tile, cols, buffer)
                                        : QuantizedTensor::values_of(job.x, tile.part)
                                              .row_range(tile.row, tile.rows())
                                              .columns(tile.col, cols);
  auto loaded = std::make_unique_for_overwrite<LoadedTile>();
  dispatch_float(x.dtype,
                 [&]<typename T>() { load_lines<T>(columnwise ? x.transposed() : x, loaded->lines); });
  transform_and_measure(*loaded, columnwise && job.out.hadamard, job.out.unsigned_hadamard);
  return loaded;
}

void raise_amax(const Copy& copy, int part, float amax) {
  if (!copy.present) return;
  const std::atomic_ref<float> known(*copy.global.at<float>(part));
  for (float seen = known.load(); seen < amax && !known.compare_exchange_weak(seen, amax);) {
  }
}

void measure_tile(const QuantizeJob& job, const Tile& tile) {
  const auto measure = [&](bool columnwise) {
    const std::unique_ptr<LoadedTile> loaded = load(job, tile, columnwise);
    float amax = loaded->amax_over(0, kTileSide, 0, kRunsPerTile);
    for (int i = 0; job.amax_keeps_nans() && i < kTileSide * kRunsPerTile; ++i)
      amax = std::max(amax, amax_of_nans(loaded->lines[i / kRunsPerTile][i % kRunsPerTile]));
    return amax;
  };
  const float amax = measure(false);
  raise_amax(job.out.row, tile.part.index, amax);
  raise_amax(job.out.col, tile.part.index, job.out.hadamard ? measure(true) : amax);
}

// For MXFP8's column-wise copy, whose lines are stored as columns.
void store_down_column(const PartCopy& to, const Words<16>& codes, int first_row, int col) {
  if (col >= to.code_bytes) return;
  for (int i = 0; i < std::min(kRunLength, to.code_rows - first_row); ++i) {
    to.codes[(first_row + i) * to.pitch + col] = codes.byte(i);
  }
}

// `lines` has them as rows.
void store_rounded(const Matrix& lines, const Pairs& pairs, int line, int run) {
  const auto values = bit_cast<std::array<BFloat16, kRunLength>>(pairs);
  for (int i = 0; i < kRunLength && run * kRunLength + i < lines.cols; ++i)
    *lines.at<BFloat16>(line, run * kRunLength + i) = values[i];
}

template <Family kFamily>
TURNOUT_CPU_CLONES void encode_tile(const QuantizeJob& job, const Tile& tile, bool columnwise,
                                    const LoadedTile& loaded) {
  constexpr int kRunsPerBlock = block_length(kFamily) / kRunLength;
  constexpr int kBlocks = kRunsPerTile / kRunsPerBlock;
  const Encoder<kFamily> encoder(job, tile, columnwise);
  const Blocking blocking = job.out.format.blocking;
  const int block_lines = blocking == Blocking::kLine ? 1 : block_length(kFamily);
  const Matrix rounded = job.rounds() ? job.rounded_tile(tile, columnwise) : Matrix{};
  std::array<BlockScale, kBlocks> scales{};
  for (int line = 0; line < kTileSide; ++line) {
    for (int block = 0; block < kBlocks && line % block_lines == 0; ++block) {
      scales[block] =
          encoder.scale_for(blocking == Blocking::kPart
                                ? encoder.part_amax()
                                : loaded.amax_over(line, block_lines, block * kRunsPerBlock, kRunsPerBlock));
    }
    for (int run = 0; run < kRunsPerTile; ++run) {
      const Run& values = loaded.lines[line][run];
      const BlockScale scale = scales[run / kRunsPerBlock];
      if (rounded) {
        const Pairs pairs = rounded_run(job, encoder, values, scale, line, run);
        if (!columnwise) {
          job.for_each_place(tile, line, [&](int row) { store_rounded(rounded, pairs, row, run); });
        } else if (line < rounded.cols) {
          store_rounded(rounded.transposed(), pairs, line, run);
        }
        continue;
      }
      const auto codes = encoder.encode(values, scale.multiplier, line, run);
      if constexpr (kFamily == Family::kMxFp8) {
        if (columnwise) {
          store_down_column(encoder.target(), codes, tile.row + run * kRunLength, tile.col + line);
          continue;
        }
      }
      encoder.writer(run).store(line, codes);
    }
    if constexpr (kFamily == Family::kFp8) encoder.store_float_scale(scales[0].stored, line);
    for (int quad = 0; quad < kBlocks / 4 && !rounded; ++quad) {
      uint32_t word = 0;
      for (int i = 0; i < 4; ++i) word |= scales[4 * quad + i].stored << (8 * i);
      encoder.store_scale_quad({{word}}, line, quad);
    }
  }
}

template <Family kFamily>
TURNOUT_CPU_CLONES void decode_tile(const DequantizeJob& job, const Tile& tile) {
  if (job.columnwise) return dequantize_columns<kFamily>(job, tile, 0, 1);
  dequantize_rows<kFamily>(job, tile, 0, 1);
}

template <Family kFamily, Walk kWalk, typename T>
TURNOUT_CPU_CLONES void decode_squares(const DequantizeJob& job, const Tile& tile) {
  const Squares<kFamily, kWalk, T> squares(job, tile.part);
  for (int index = 0; index < kSquaresPerTile; ++index) squares.dequantize(tile, index);
}

template <Family kFamily, typename T>
TURNOUT_CPU_CLONES void encode_weight_blocks(const QuantizeJob& job, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end; ++index)
    WeightBlock<kFamily, T>(job, index).encode(0, 1, [](float value) { return value; });
}

void quantize_weights(const QuantizeJob& job) {
  const int64_t per_task = kTilesPerTask * kTileSide * kTileSide / max_of(weight_block_length(job.out), 1);
  dispatch_weight_block(job, [&]<Family kFamily, typename T>() {
    parallel_for(count_weight_blocks(job.out), max_of<int64_t>(per_task, 1),
                 [&](int64_t begin, int64_t end) { encode_weight_blocks<kFamily, T>(job, begin, end); });
  });
}

}  // namespace

void fill_offsets_on_cpu(std::span<const int64_t> sizes, const QuantizedTensor& out) {
  out.offsets[0] = out.first_bands()[0] = 0;
  for (int part = 0; part < out.parts; ++part) {
    const auto rows = static_cast<int>(sizes[part]);
    out.offsets[part + 1] = out.offsets[part] + rows;
    out.first_bands()[part + 1] = out.first_bands()[part] + pieces(rows, kTileSide);
  }
}

void run_on_cpu(const QuantizeJob& job) {
  if (job.out.format.is_for_weights()) return quantize_weights(job);
  prepare(job.out);
  if (job.out.format.needs_part_amax()) {
    for_each_tile(job.out, [&](int /*band*/, const Tile& tile) {
      if (tile.part.rows > 0) measure_tile(job, tile);
    });
  }
  for_each_tile(job.out, [&](int /*band*/, const Tile& tile) {
    for (const bool columnwise : {false, true}) {
      if (tile.part.rows == 0 || !job.out.copy(columnwise).present) continue;
      dispatch_family(job.out.format.family, [&]<Family kFamily>() {
        if constexpr (kFamily != Family::kInt4)
          encode_tile<kFamily>(job, tile, columnwise, *load(job, tile, columnwise));
      });
    }
  });
}

void run_on_cpu(const DequantizeJob& job) {
  for_each_tile(job.from, [&, in_squares = can_take_squares(job)](int band, Tile tile) {
    clear_after_splits(job, band, tile.col, 0, 1);
    tile.part = job.written(tile.part);
    if (tile.part.rows == 0) return;
    if (in_squares) {
      return dispatch_squares(job, [&]<Family kFamily, Walk kWalk, typename T>() {
        decode_squares<kFamily, kWalk, T>(job, tile);
      });
    }
    dispatch_family(job.from.format.family, [&]<Family kFamily>() { decode_tile<kFamily>(job, tile); });
  });
}

void run_on_cpu(const ConvertJob& job) {
  prepare(job.to);
  for_each_tile(job.to, [&](int /*band*/, const Tile& tile) {
    if (tile.part.rows > 0) convert_tile(job, tile, 0, 1);
  });
}

}  // namespace turnout::quant
