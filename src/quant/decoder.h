// Reads one copy of one part back: its codes, its scales, and their products as float32.
#pragma once

#include <cstdint>
#include <type_traits>

#include "quant/hadamard.h"
#include "quant/jobs.h"

namespace turnout::quant {

// The values of codes, before any zero point or scale. The GPU converts two at a time, by way of float16.
template <Family kFamily, typename Fp8, int kBytes, int kCount>
TURNOUT_HOST_DEVICE void decode_codes(const Words<kBytes>& codes, float (&values)[kCount]) {
  TURNOUT_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kFamily == Family::kInt4) {
      // As the last bits of 2^23, which takes no conversion.
      values[i] = bit_cast<float>(0x4B000000U | (codes.words[i / 8] >> (i % 8 * 4) & 15U)) - 0x1p23F;
    } else if constexpr (element_bits(kFamily) == 4) {
      if (i % 8 < 4) decode_e2m1_pair(codes.words[i / 8], i % 8, values[i], values[i + 4]);
    } else if (i % 2 == 0) {
      decode_fp8_pair<Fp8>(codes.words[i / 4] >> (i % 4 * 8), values[i], values[i + 1]);
    }
  }
}

// `line` and `element` count from the part's corner, and `element` is a multiple of the count that is asked
// for.
template <Family kFamily>
class Decoder {
 public:
  using StoredScale = std::conditional_t<kFamily == Family::kFp8, uint32_t,
                                         std::conditional_t<kFamily == Family::kInt4, uint16_t, uint8_t>>;

  // `exact` leaves out the float32 scales.
  TURNOUT_HOST_DEVICE Decoder(const QuantizedTensor& tensor, const Part& part, bool columnwise,
                              bool exact = false)
      : format_(tensor.format),
        lines_are_rows_(!columnwise || tensor.format.transposes(true)),
        exact_(exact),
        part_(part.index),
        global_kind_(exact ? GlobalScale::kMultiplier : tensor.copy(columnwise).global_kind),
        global_(tensor.copy(columnwise).global),
        zero_points_(kFamily == Family::kInt4 && format_.has_zero_points ? tensor.zero_points[part.index]
                                                                         : Matrix{}),
        from_(tensor.part_copy(part, columnwise)) {}

  TURNOUT_HOST_DEVICE const PartCopy& source() const { return from_; }

  TURNOUT_HOST_DEVICE const StoredScale* stored_scale(int line, int element) const {
    const auto* scales = reinterpret_cast<const StoredScale*>(from_.scales);
    const int block = block_of(element);
    if (kFamily != Family::kFp8 || format_.blocking == Blocking::kLine)
      return scales + from_.scale_index(line, block);
    if (format_.blocking == Blocking::kRow) return scales + line * from_.outer_stride;
    return format_.blocking == Blocking::kPart ? scales : scales + from_.scale_index(line / kTileSide, block);
  }

  // From one line's stored scale to the next one's, within an aligned run of 32 lines.
  TURNOUT_HOST_DEVICE int64_t scale_step() const {
    if (kFamily == Family::kFp8)
      return format_.blocking == Blocking::kLine || format_.blocking == Blocking::kRow ? from_.outer_stride
                                                                                       : 0;
    return from_.swizzled ? 16 : from_.outer_stride;
  }

  // What is taken from the value of an INT4 code before its scale.
  TURNOUT_HOST_DEVICE float zero_point(int line, int element) const {
    return static_cast<float>(format_.has_zero_points ? *zero_points_.at<uint8_t>(line, block_of(element))
                                                      : kMiddleCode);
  }

  // NVFP4's number for the part, or for the line's run of it.
  TURNOUT_HOST_DEVICE float global(int line) const {
    if (kFamily != Family::kNvFp4 || exact_) return 1;
    const int runs = static_cast<int>(global_.cols);
    return *global_.at<float>(part_, runs == 1 ? 0 : line / (from_.grid.outer / runs));
  }

  // The function from a stored scale to the scale, unless NVFP4's global one is a divisor.
  TURNOUT_HOST_DEVICE auto multiplying_rule(int line) const {
    const float range = global_kind_ == GlobalScale::kAmax ? 1 / kNvFp4Range : 1;
    return [exact = exact_, number = global(line), range, float16 = format_.float16_scales](uint32_t stored) {
      if (kFamily == Family::kInt4)
        return float16 ? to_float(Float16{static_cast<uint16_t>(stored)}) : bit_cast<float>(stored << 16);
      if (kFamily == Family::kFp8) return exact ? 1.0F : bit_cast<float>(stored);
      return kFamily == Family::kNvFp4 ? (decode_fp8<E4M3>(stored) * number) * range : decode_e8m0(stored);
    };
  }

  TURNOUT_HOST_DEVICE float scale_from(uint32_t stored, int line) const {
    if (kFamily == Family::kNvFp4 && global_kind_ == GlobalScale::kDivisor)
      return decode_fp8<E4M3>(stored) / global(line);
    return multiplying_rule(line)(stored);
  }

  // What the value of a code is multiplied by.
  TURNOUT_HOST_DEVICE float scale(int line, int element) const {
    return scale_from(load_aligned<StoredScale>(stored_scale(line, element)), line);
  }

  template <int kCount>
  TURNOUT_HOST_DEVICE auto codes(int line, int element) const {
    using Codes = Words<kCount * element_bits(kFamily) / 8>;
    if (!lines_are_rows_) {
      return load_words<Codes>(from_.codes + element * from_.pitch + line, from_.pitch,
                               from_.code_rows - element);
    }
    const int byte = format_.code_bytes(element);
    return load_words<Codes>(from_.codes + line * from_.pitch + byte, 1, from_.code_bytes - byte);
  }

  template <int kCount>
  TURNOUT_HOST_DEVICE void decode(int line, int element, float (&values)[kCount]) const {
    const auto stored = codes<kCount>(line, element);
    const float factor = scale(line, element);
    if (element_bits(kFamily) == 8 && format_.e5m2) {
      decode_codes<kFamily, E5M2>(stored, values);
    } else {
      decode_codes<kFamily, E4M3>(stored, values);
    }
    if constexpr (kFamily == Family::kInt4) {
      const float zero = zero_point(line, element);
      TURNOUT_UNROLL
      for (float& value : values) value -= zero;
    }
    TURNOUT_UNROLL
    for (float& value : values) value = rounded_product(value, factor);
  }

 private:
  TURNOUT_HOST_DEVICE int block_of(int element) const {
    return kFamily == Family::kInt4 ? element >> format_.block_shift : element / block_length(kFamily);
  }

  Format format_;
  bool lines_are_rows_;
  bool exact_;
  int part_;
  GlobalScale global_kind_;
  Matrix global_;
  Matrix zero_points_;
  PartCopy from_;
};

TURNOUT_HOST_DEVICE float nvfp4_global_scale(const QuantizedTensor& tensor, const Part& part, bool columnwise,
                                             int line) {
  constexpr uint32_t kOneInE4M3 = 0x38;
  return Decoder<Family::kNvFp4>(tensor, part, columnwise).scale_from(kOneInE4M3, line);
}

// The float32 scale of an element: the one that an exact Decoder leaves out.
TURNOUT_HOST_DEVICE float float_scale(const QuantizedTensor& tensor, const Part& part, bool columnwise,
                                      int line, int element) {
  if (tensor.format.has_float_scales())
    return Decoder<Family::kFp8>(tensor, part, columnwise).scale(line, element);
  return tensor.format.family == Family::kNvFp4 ? nvfp4_global_scale(tensor, part, columnwise, line) : 1;
}

// Stores the first `count` values, `stride` apart.
template <typename T, int kCount>
TURNOUT_HOST_DEVICE void store_as(T* to, int64_t stride, int count, const float (&values)[kCount]) {
  constexpr int kLength = 16 / sizeof(T);
  if (stride != 1 || count < kCount || !is_aligned(to, 16)) {
    TURNOUT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i * stride] = from_float<T>(values[i]);
    }
    return;
  }
  TURNOUT_UNROLL
  for (int first = 0; first < kCount; first += kLength) {
    T rounded[kLength];
    TURNOUT_UNROLL
    for (int i = 0; i < kLength; ++i) rounded[i] = from_float<T>(values[first + i]);
    store_aligned(to + first, bit_cast<Words<16>>(rounded));
  }
}

// Along a row of `out`, as far as it goes.
template <int kCount>
TURNOUT_HOST_DEVICE void store_values(const Matrix& out, int row, int col, const float (&values)[kCount]) {
  const int count = static_cast<int>(out.cols) - col;
  if (out.dtype == DType::kBFloat16)
    return store_as(out.at<BFloat16>(row, col), out.col_stride, count, values);
  if (out.dtype == DType::kFloat16) return store_as(out.at<Float16>(row, col), out.col_stride, count, values);
  store_as(out.at<float>(row, col), out.col_stride, count, values);
}

// The functions below take a tile's items from `first` on, `step` apart, so that threads can share the tile.
// Consecutive items write along a row of the output.

template <Family kFamily>
TURNOUT_HOST_DEVICE void dequantize_rows(const DequantizeJob& job, const Tile& tile, int first, int step) {
  constexpr int kCount = 8;  // one 16-byte store of a 16-bit type, so that a warp writes whole sectors
  constexpr int kItemsPerRow = kTileSide / kCount;
  const Decoder<kFamily> decoder(job.from, tile.part, false, job.is_exact(tile.part));
  const Matrix out = QuantizedTensor::values_of(job.out, tile.part);
  for (uint32_t item = first; item < tile.rows() * uint32_t{kItemsPerRow}; item += step) {
    const int row = tile.row + static_cast<int>(item / kItemsPerRow);
    const int col = tile.col + static_cast<int>(item % kItemsPerRow) * kCount;
    if (col >= job.from.cols) continue;
    float values[kCount];
    decoder.decode(row, col, values);
    store_values(out, row, col, values);
  }
}

template <Family kFamily>
TURNOUT_HOST_DEVICE void dequantize_columns(const DequantizeJob& job, const Tile& tile, int first, int step) {
  const Decoder<kFamily> decoder(job.from, tile.part, true, job.is_exact(tile.part));
  Matrix out = QuantizedTensor::values_of(job.out, tile.part).transposed();
  out.cols = tile.part.rows;
  for (int item = first; item < pieces(tile.rows(), kRunLength) * kTileSide; item += step) {
    const int row = tile.row + item / kTileSide * kRunLength;
    const int col = tile.col + item % kTileSide;
    if (col >= job.from.cols) continue;
    Run run;
    decoder.decode(col, row, run.values);
    if (kFamily == Family::kNvFp4 && job.from.hadamard && !job.as_stored)
      inverse_hadamard_transform(run, job.from.unsigned_hadamard);
    store_values(out, col, row, run.values);
  }
}

// Zeroes the output's rows after the last split, as far as they lie in its 128 rows number `band`.
TURNOUT_HOST_DEVICE void clear_after_splits(const DequantizeJob& job, int band, int col, int first,
                                            int step) {
  if (!job.from.is_split || !job.zero_fill) return;
  const int begin = max_of(band * kTileSide, job.from.rows_in_splits());
  const int rows = clamp(min_of((band + 1) * kTileSide, job.from.rows) - begin, 0, int{kTileSide});
  for (int item = first; item < rows * kTileSide; item += step) {
    const int column = col + item % kTileSide;
    if (column < job.from.cols) job.out.first.store_float(begin + item / kTileSide, column, 0);
  }
}

TURNOUT_HOST_DEVICE void convert_tile(const ConvertJob& job, const Tile& tile, int first, int step) {
  const PartCopy from = job.from.part_copy(tile.part, job.columnwise);
  const PartCopy to = job.to.part_copy(tile.part, job.columnwise);
  const int length = block_length(job.from.format.family);
  const int blocks = kTileSide / length;
  const int first_block = tile.first_element(job.columnwise) / length;
  for (int item = first; item < kTileSide * blocks; item += step) {
    const int o = tile.first_line(job.columnwise) + item / blocks;
    const int i = first_block + item % blocks;
    if (i >= to.grid.padded_inner) continue;
    const bool valid = o < from.grid.outer && i < from.grid.inner;
    to.scales[to.scale_index(o, i)] = valid ? from.scales[from.scale_index(o, i)] : 0;
  }
}

}  // namespace turnout::quant
