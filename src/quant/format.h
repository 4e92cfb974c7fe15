// The quantized formats, and the shape of the scales that each gives a matrix.
//
// A *line* is what blocks run along: a row for the row-wise copy and a column for the column-wise one. A
// *run* is 16 consecutive elements of a line, the unit in which both backends encode and decode.
#pragma once

#include <array>
#include <cstdint>

#include "core/portability.h"

namespace turnout::quant {

inline constexpr int kRunLength = 16;
// No block crosses a multiple of this, in either direction, so tiles of this side are independent.
inline constexpr int kTileSide = 128;
inline constexpr int kRunsPerTile = kTileSide / kRunLength;

struct Run {
  float values[kRunLength];
};

enum class Family : uint8_t { kMxFp8, kMxFp4, kNvFp4, kFp8, kInt4 };

// What shares a scale: a block of a line, a square of such blocks, a whole part or a whole row.
enum class Blocking : uint8_t { kLine, kSquare, kPart, kRow };

// INT4's zero point, where a tensor has none of its own.
inline constexpr uint32_t kMiddleCode = 8;

TURNOUT_HOST_DEVICE constexpr int element_bits(Family family) {
  return family == Family::kMxFp4 || family == Family::kNvFp4 || family == Family::kInt4 ? 4 : 8;
}

// For INT4 it is the shortest: see Format::block.
TURNOUT_HOST_DEVICE constexpr int block_length(Family family) {
  if (family == Family::kFp8) return 128;
  return family == Family::kNvFp4 ? 16 : 32;
}

struct Format {
  Family family = Family::kMxFp8;
  Blocking blocking = Blocking::kLine;
  bool e5m2 = false;
  // INT4's:
  uint8_t block_shift = 0;      // a block has 1 << block_shift elements
  bool float16_scales = false;  // or else bfloat16
  bool has_zero_points = false;

  bool operator==(const Format&) const = default;
  TURNOUT_HOST_DEVICE bool has_float_scales() const { return family == Family::kFp8; }
  // Whether float32 scales change along a line.
  TURNOUT_HOST_DEVICE bool has_float_blocks() const {
    return has_float_scales() && (blocking == Blocking::kLine || blocking == Blocking::kSquare);
  }
  // These have neither a column-wise copy nor splits.
  TURNOUT_HOST_DEVICE bool is_for_weights() const {
    return family == Family::kInt4 || blocking == Blocking::kRow;
  }
  TURNOUT_HOST_DEVICE int block() const {
    return family == Family::kInt4 ? 1 << block_shift : block_length(family);
  }
  TURNOUT_HOST_DEVICE int scale_bytes() const {
    if (family == Family::kInt4) return 2;
    return has_float_scales() ? 4 : 1;
  }
  TURNOUT_HOST_DEVICE bool scales_whole_parts() const {
    return has_float_scales() && blocking == Blocking::kPart;
  }
  TURNOUT_HOST_DEVICE bool needs_part_amax() const {
    return family == Family::kNvFp4 || scales_whole_parts();
  }
  // Whether a copy's codes are stored as the transpose of the input.
  TURNOUT_HOST_DEVICE bool transposes(bool columnwise) const {
    return columnwise && family != Family::kMxFp8;
  }
  TURNOUT_HOST_DEVICE int code_bytes(int elements) const {
    return element_bits(family) == 4 ? (elements + 1) >> 1 : elements;
  }
};

struct FormatEntry {
  const char* name;
  Family family;
  bool e5m2;
  const char* blocks;  // for an error
};

// In the order of turnout_format.
inline constexpr std::array kFormats{
    FormatEntry{"mxfp8", Family::kMxFp8, false, "1x32"},
    FormatEntry{"mxfp8_e5m2", Family::kMxFp8, true, "1x32"},
    FormatEntry{"mxfp4", Family::kMxFp4, false, "1x32"},
    FormatEntry{"nvfp4", Family::kNvFp4, false, "1x16 or 16x16"},
    FormatEntry{"fp8", Family::kFp8, false, "1x128, 128x128 or a whole row"},
    FormatEntry{"fp8_e5m2", Family::kFp8, true, "1x128, 128x128 or a whole row"},
    FormatEntry{"int4", Family::kInt4, false, "1x32, 1x64 or 1x128"},
};

// Calls `body.operator()<kFamily>()`.
template <typename Body>
void dispatch_family(Family family, Body&& body) {
  switch (family) {
    case Family::kMxFp8: return body.template operator()<Family::kMxFp8>();
    case Family::kMxFp4: return body.template operator()<Family::kMxFp4>();
    case Family::kNvFp4: return body.template operator()<Family::kNvFp4>();
    case Family::kFp8: return body.template operator()<Family::kFp8>();
    case Family::kInt4: return body.template operator()<Family::kInt4>();
  }
}

// ceil_div and round_up for lengths, which are never negative: a shift or a mask on the device.
TURNOUT_HOST_DEVICE constexpr int pieces(int length, int piece) {
  return static_cast<int>(static_cast<uint32_t>(length + piece - 1) / static_cast<uint32_t>(piece));
}

TURNOUT_HOST_DEVICE constexpr int padded(int length, int piece) { return pieces(length, piece) * piece; }

// The scales of one copy of one matrix: `outer` counts lines, or squares of them, and `inner` blocks along
// one.
struct ScaleGrid {
  int outer = 1;
  int inner = 1;
  int padded_outer = 1;
  int padded_inner = 1;
  bool inner_first = false;  // the compact array is [inner, outer]

  TURNOUT_HOST_DEVICE int64_t size() const { return int64_t{padded_outer} * padded_inner; }

  // 512-byte tiles of 128 outer by 4 inner.
  TURNOUT_HOST_DEVICE int64_t swizzled_index(int o, int i) const {
    const int64_t tile = int64_t{o >> 7} * (padded_inner >> 2) + (i >> 2);
    return tile * 512 + ((o & 31) * 16 + ((o >> 5) & 3) * 4 + (i & 3));
  }
};

TURNOUT_HOST_DEVICE ScaleGrid scale_grid(Format format, bool columnwise, int rows, int cols) {
  const int lines = columnwise ? cols : rows;
  const int blocks = pieces(columnwise ? rows : cols, format.block());
  if (format.family == Family::kInt4) return {lines, blocks, lines, blocks, false};
  if (!format.has_float_scales()) {
    return {lines, blocks, padded(lines, 128), padded(blocks, 4), columnwise && !format.transposes(true)};
  }
  if (format.blocking == Blocking::kLine) return {lines, blocks, padded(lines, 4), blocks, true};
  if (format.blocking == Blocking::kPart) return {};
  if (format.blocking == Blocking::kRow) return {lines, 1, lines, 1, false};
  const int squares = pieces(lines, 128);
  return {squares, blocks, squares, padded(blocks, 4), false};
}

}  // namespace turnout::quant
