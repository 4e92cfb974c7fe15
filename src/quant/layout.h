// Where the bytes of a quantized tensor lie: the unchecked form of turnout_quantized that backends take.
//
// A tensor is a sequence of parts, each quantized as if alone. A *band* is 128 rows of one part, and a *tile*
// 128 columns of a band. With splits, the buffers of scales and of transposed codes are divided by band.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "quant/format.h"

namespace turnout::quant {

// How NVFP4's float32 number per part enters a block's scale.
enum class GlobalScale : uint8_t { kAmax, kMultiplier, kDivisor };

// One copy of all parts. A stack steps from batch to batch, or from band to band.
struct Copy {
  bool present = false;
  GlobalScale global_kind = GlobalScale::kAmax;
  MatrixStack codes;
  MatrixStack scales;  // indexed as [outer, inner]
  Matrix global;       // [parts, runs of lines]
};

struct alignas(16) Part {
  int index = 0;
  int first_row = 0;  // of a split
  int rows = 0;       // none for a band that no split takes
  int first_band = 0;
};

struct Tile {
  Part part;
  int row = 0;  // within the part
  int col = 0;

  TURNOUT_HOST_DEVICE int rows() const { return min_of(part.rows - row, int{kTileSide}); }
  TURNOUT_HOST_DEVICE int first_line(bool columnwise) const { return columnwise ? col : row; }
  TURNOUT_HOST_DEVICE int first_element(bool columnwise) const { return columnwise ? row : col; }
};

// One copy of one part.
struct PartCopy {
  uint8_t* codes;
  int64_t pitch;  // bytes between rows of codes
  int code_rows;
  int code_bytes;  // in a row, with any padding that is to be written
  uint8_t* scales;
  ScaleGrid grid;
  int64_t outer_stride;
  int64_t inner_stride;
  bool swizzled;

  TURNOUT_HOST_DEVICE int64_t scale_index(int o, int i) const {
    return swizzled ? grid.swizzled_index(o, i) : o * outer_stride + i * inner_stride;
  }
  TURNOUT_HOST_DEVICE float& float_scale(int o, int i) const {
    return reinterpret_cast<float*>(scales)[o * outer_stride + i * inner_stride];
  }
};

// Enough for any sizes: each split that has rows wastes less than one band.
TURNOUT_HOST_DEVICE int bands_for(int rows, int splits) {
  return (rows + (kTileSide - 1) * max_of(min_of(splits, rows), 1)) / kTileSide;
}

struct QuantizedTensor {
  Format format;
  bool swizzled = false;
  bool hadamard = false;
  bool unsigned_hadamard = false;
  bool is_split = false;
  // Splits that only a product reads. Nothing is written outside them, and transposed FP8 codes are one
  // [cols, 128 * bands] array.
  bool is_scratch = false;
  int parts = 1;
  int rows = 0;  // of a batch, or of all splits and what follows them
  int cols = 0;
  int bands = 0;
  int32_t* offsets = nullptr;
  Copy row;
  Copy col;
  MatrixStack zero_points;  // INT4's, optional: uint8 [rows, blocks], with strides of their own

  TURNOUT_HOST_DEVICE const Copy& copy(bool columnwise) const { return columnwise ? col : row; }
  MatrixStack fp8_codes(bool columnwise) const {
    MatrixStack codes = copy(columnwise).codes;
    codes.first.dtype = format.e5m2 ? DType::kFloat8E5M2 : DType::kFloat8E4M3;
    return codes;
  }
  TURNOUT_HOST_DEVICE int tiles_per_band() const { return pieces(cols, kTileSide); }
  TURNOUT_HOST_DEVICE int64_t tiles() const { return int64_t{bands} * tiles_per_band(); }
  TURNOUT_HOST_DEVICE int32_t* first_bands() const { return offsets + parts + 1; }
  TURNOUT_HOST_DEVICE int rows_in_splits() const { return clamp(offsets[parts], 0, rows); }

  TURNOUT_HOST_DEVICE Part batch_of(int band) const {
    const int bands_per_part = pieces(rows, kTileSide);
    const int index = parts == 1 ? 0 : band / bands_per_part;
    return {index, 0, rows, index * bands_per_part};
  }

  // Whatever `offsets` holds, the part lies within the buffers.
  TURNOUT_HOST_DEVICE Part part_of(int band) const {
    if (!is_split) return batch_of(band);
    const Part part = split(first_to_end_after(first_bands(), band));
    return band >= part.first_band && band < part.first_band + pieces(part.rows, kTileSide) ? part : Part{};
  }

  TURNOUT_HOST_DEVICE Part split_with_row(int index) const {
    const Part part = split(first_to_end_after(offsets, index));
    return index >= part.first_row && index < part.first_row + part.rows ? part : Part{};
  }

  TURNOUT_HOST_DEVICE Part split(int index) const {
    if (index == parts) return {};
    const int first_row = clamp(offsets[index], 0, rows);
    const int length = clamp(offsets[index + 1], first_row, rows) - first_row;
    const int first_band = clamp(first_bands()[index], 0, bands);
    return first_band + pieces(length, kTileSide) <= bands ? Part{index, first_row, length, first_band}
                                                           : Part{};
  }

  // The index of a split, or `parts`.
  TURNOUT_HOST_DEVICE int first_to_end_after(const int32_t* bounds, int place) const {
    int index = 0;
    for (int end = parts; index < end;) {
      const int middle = (index + end) / 2;
      if (bounds[middle + 1] > place) {
        end = middle;
      } else {
        index = middle + 1;
      }
    }
    return index;
  }

  TURNOUT_HOST_DEVICE static Tile tile_of(const Part& part, int band, int tile_in_band) {
    return {part, (band - part.first_band) * kTileSide, tile_in_band * kTileSide};
  }

  // The rows of `part` among values that are arranged like this tensor.
  TURNOUT_HOST_DEVICE static Matrix values_of(const MatrixStack& values, const Part& part) {
    return values.first.advanced(part.index * values.stride + part.first_row * values.first.row_stride);
  }

  // The elements in a row of transposed codes.
  TURNOUT_HOST_DEVICE int transposed_length(int part_rows) const {
    if (is_split) return padded(part_rows, kTileSide);
    return hadamard ? padded(part_rows, kRunLength) : part_rows;
  }

  TURNOUT_HOST_DEVICE PartCopy part_copy(const Part& part, bool columnwise) const {
    const Copy& from = copy(columnwise);
    const int64_t step = is_split ? part.first_band : part.index;
    PartCopy to{};
    to.codes = static_cast<uint8_t*>(from.codes.first.data);
    to.pitch = from.codes.first.row_stride;
    if (format.transposes(columnwise)) {
      to.code_rows = cols;
      to.code_bytes = format.code_bytes(transposed_length(part.rows));
      to.codes += step * from.codes.stride;
      if (is_split && !(is_scratch && format.has_float_scales())) to.pitch = to.code_bytes;
    } else {
      to.code_rows = part.rows;
      to.code_bytes = format.code_bytes(cols);
      to.codes += part.index * from.codes.stride + part.first_row * to.pitch;
    }
    to.scales = static_cast<uint8_t*>(from.scales.first.data) +
                (format.scales_whole_parts() ? part.index : step) * from.scales.stride * format.scale_bytes();
    to.grid = scale_grid(format, columnwise, part.rows, cols);
    to.outer_stride = from.scales.first.row_stride;
    to.inner_stride = from.scales.first.col_stride;
    if (is_split) {
      to.outer_stride = to.grid.inner_first ? 1 : to.grid.padded_inner;
      to.inner_stride = to.grid.inner_first ? to.grid.padded_outer : 1;
    }
    to.swizzled = swizzled;
    return to;
  }
};

// Calls clear(bytes, count) on this band's share of what no tile of a split tensor writes: the scales after a
// split's own, a band that no split takes, and the rows after the last split.
template <typename Clear>
TURNOUT_HOST_DEVICE void for_each_gap(const QuantizedTensor& tensor, const Part& part, int band,
                                      bool columnwise, Clear&& clear) {
  const Copy& copy = tensor.copy(columnwise);
  if (!copy.present || tensor.is_scratch) return;
  if (!tensor.format.scales_whole_parts()) {
    const int64_t band_bytes = copy.scales.stride * tensor.format.scale_bytes();
    const int64_t used = scale_grid(tensor.format, columnwise, part.rows, tensor.cols).size();
    const int64_t used_end = part.first_band * band_bytes + used * tensor.format.scale_bytes();
    const int64_t begin = max_of(band * band_bytes, used_end);
    clear(static_cast<uint8_t*>(copy.scales.first.data) + begin,
          max_of<int64_t>((band + 1) * band_bytes - begin, 0));
  }
  if (!copy.codes) return;
  if (tensor.format.transposes(columnwise)) {
    if (part.rows == 0) clear(copy.codes[band].at<uint8_t>(0), copy.codes.stride);
    return;
  }
  const int begin = max_of(band * kTileSide, tensor.rows_in_splits());
  const int end = min_of((band + 1) * kTileSide, tensor.rows);
  if (begin < end) clear(copy.codes.first.at<uint8_t>(begin), (end - begin) * copy.codes.first.cols);
}

}  // namespace turnout::quant
