// The small steps around a quantized product, for core/each.h: group tables, and tables of float32 scales.
#pragma once

#include <cstdint>

#include "gemm/problem.h"
#include "quant/decoder.h"

namespace turnout::gemm {

// One factor for all the columns of each group.
inline Scales group_factors(const float* factors, int32_t groups) {
  return {{{const_cast<float*>(factors), 1, 1, 0, 0}, groups, 1}, kScaleBlock, kUnbounded};
}

// Calls body(index, span) for all spans. They are loaded in batches, or a GPU would wait for each in turn.
template <typename Body>
TURNOUT_HOST_DEVICE void for_each_span(const GroupTable& table, Body&& body) {
  constexpr int kInFlight = 16;
  for (int first = 0; first < table.count; first += kInFlight) {
    GroupSpan spans[kInFlight];
    TURNOUT_UNROLL
    for (int i = 0; i < kInFlight; ++i) spans[i] = table.spans[min_of(first + i, table.count - 1)];
    TURNOUT_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < table.count) body(first + i, spans[i]);
    }
  }
}

// An item is a split.
struct SizesOfSplits {
  const int32_t* offsets;
  int64_t* sizes;

  TURNOUT_HOST_DEVICE void operator()(int64_t split) const {
    sizes[split] = int64_t{offsets[split + 1]} - offsets[split];
  }
};

// The offsets of splits that are the groups. An item is a span.
struct SplitsOfGroups {
  GroupTable groups;
  int32_t* first_rows;
  int32_t* first_bands;

  TURNOUT_HOST_DEVICE void operator()(int64_t index) const {
    const GroupSpan span = groups.spans[index];
    int bands = 0;
    for_each_span(groups, [&](int /*place*/, const GroupSpan& other) {
      bands += other.group < span.group ? quant::pieces(other.rows, quant::kTileSide) : 0;
    });
    first_rows[span.group] = span.begin;
    first_bands[span.group] = bands;
    if (span.group + 1 < groups.count) return;
    first_rows[groups.count] = span.begin + span.rows;
    first_bands[groups.count] = bands + quant::pieces(span.rows, quant::kTileSide);
  }
};

// One table for each batch of `batch_size` consecutive groups, which it counts from 0. Each keeps the whole
// table's range of rows, so that none takes the others' rows for ones to zero. An item is a span.
struct BatchesOfGroups {
  GroupTable whole;
  int32_t batch_size;
  GroupSummary* summaries;
  GroupSpan* spans;
  int32_t* sizes;  // [groups]

  TURNOUT_HOST_DEVICE void operator()(int64_t index) const {
    const GroupSpan span = whole.spans[index];
    const int first = span.group / batch_size * batch_size;
    int place = 0;
    int occupied = 0;
    for_each_span(whole, [&](int i, const GroupSpan& other) {
      const bool together = other.group >= first && other.group < first + batch_size;
      place += together && i < index ? 1 : 0;
      occupied += together && other.rows > 0 ? 1 : 0;
    });
    spans[first + place] = {span.group - first, span.begin, span.rows};
    sizes[span.group] = span.rows;
    if (place == 0) summaries[first / batch_size] = {whole.summary->begin, whole.summary->end, occupied, 0};
  }
};

// Finds the splits of x that are groups. Only those can leave their float32 scales to the product. An item is
// both a split and a span.
struct MatchSplits {
  quant::QuantizedTensor x;
  GroupTable groups;
  int32_t* is_group;  // [splits]
  float* factors;     // [groups]: the first float32 scale of the split that the group is, or else 1

  int64_t items() const { return max_of(x.parts, groups.count); }

  TURNOUT_HOST_DEVICE static bool same(const quant::Part& part, const GroupSpan& span) {
    return part.rows > 0 && part.rows == span.rows && part.first_row == span.begin;
  }

  TURNOUT_HOST_DEVICE void operator()(int64_t index) const {
    if (index < x.parts) {
      const quant::Part part = x.split(static_cast<int>(index));
      int32_t matches = 0;
      for_each_span(groups,
                    [&](int /*place*/, const GroupSpan& span) { matches += same(part, span) ? 1 : 0; });
      is_group[index] = matches;
    }
    if (index < groups.count) {
      const GroupSpan span = groups.spans[index];
      const quant::Part part = x.split_with_row(span.begin);
      factors[span.group] = same(part, span) ? quant::float_scale(x, part, false, 0, 0) : 1;
    }
  }
};

// The scales of FP8 splits as one array. An item is a few blocks of one row.
struct TabulateRowScales {
  static constexpr int kBlocksPerItem = 8;

  quant::QuantizedTensor x;
  const int32_t* is_group;  // optional: the other splits get 1
  Matrix out;               // [rows, blocks]

  int64_t items() const { return out.rows * ceil_div<int64_t>(out.cols, kBlocksPerItem); }

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    const auto row = static_cast<int>(item % out.rows);
    const int first = static_cast<int>(item / out.rows) * kBlocksPerItem;
    const quant::Part part = x.split_with_row(row);
    const bool scaled = part.rows > 0 && (is_group == nullptr || is_group[part.index] != 0);
    const quant::Decoder<quant::Family::kFp8> decoder(x, part, false);
    float scales[kBlocksPerItem];
    TURNOUT_UNROLL
    for (int i = 0; i < kBlocksPerItem; ++i) {
      scales[i] = scaled && first + i < out.cols
                      ? decoder.scale(row - part.first_row, (first + i) * quant::kTileSide)
                      : 1;
    }
    TURNOUT_UNROLL
    for (int i = 0; i < kBlocksPerItem; ++i) {
      if (first + i < out.cols) *out.at<float>(row, first + i) = scales[i];
    }
  }
};

// The float32 scales of weights whose parts are the rows of `first` and then those of `second`. An item is
// one of them.
struct TabulateWeightScales {
  quant::QuantizedTensor first;
  quant::QuantizedTensor second;
  int32_t row_run;
  const float* factors;  // optional [groups], to multiply them by
  MatrixStack out;       // [groups, runs of rows, blocks]

  int64_t items() const { return out.count * out.first.rows * out.first.cols; }

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    const auto block = static_cast<int>(item % out.first.cols);
    const auto run = static_cast<int>(item / out.first.cols % out.first.rows);
    const auto group = static_cast<int>(item / out.first.cols / out.first.rows);
    const int row = run * row_run;
    const float scale =
        quant::float_scale(row < first.rows ? first : second, {.index = group, .rows = first.rows}, false,
                           row % first.rows, block * quant::kTileSide);
    *out[group].at<float>(run, block) = factors != nullptr ? scale * factors[group] : scale;
  }
};

// The factors of a product of the column-wise NVFP4 copies x and y and, with the Hadamard transform, the
// groups as DequantizeJob::as_stored lays them out. An item is a span.
struct PadGroups {
  quant::QuantizedTensor x;
  quant::QuantizedTensor y;
  GroupTable groups;
  GroupTable padded;
  float* factors;

  TURNOUT_HOST_DEVICE void operator()(int64_t index) const {
    const int32_t group = groups.spans[index].group;
    const quant::Part part = x.split(group);
    factors[group] = quant::float_scale(x, part, true, 0, 0) * quant::float_scale(y, part, true, 0, 0);
    if (!x.hadamard) return;
    padded.spans[index] = {group, part.first_band * quant::kTileSide,
                           quant::padded(part.rows, quant::kRunLength)};
    if (index == 0) *padded.summary = {0, padded.rows, groups.summary->occupied, 0};
  }
};

// An item is 16 bytes of a row of `to`, whose rows are contiguous.
struct CopyStack {
  MatrixStack from;
  MatrixStack to;

  TURNOUT_HOST_DEVICE int64_t length() const { return 16 / size_of(from.first.dtype); }
  TURNOUT_HOST_DEVICE int64_t items_per_row() const { return ceil_div(from.first.cols, length()); }
  int64_t items() const { return from.count * from.first.rows * items_per_row(); }

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t line = item / items_per_row();
    const int64_t col = (item - line * items_per_row()) * length();
    const int64_t count = min_of(length(), from.first.cols - col);
    const auto piece_of = [&](const MatrixStack& stack) {
      const Matrix matrix = stack[line / from.first.rows];
      return matrix.advanced(line % from.first.rows * matrix.row_stride).columns(col, count);
    };
    const Matrix source = piece_of(from);
    const Matrix target = piece_of(to);
    if (count == length() && source.rows_aligned() && target.rows_aligned())
      return quant::store_aligned(target.data, quant::load_aligned<quant::Words<16>>(source.data));
    for (int64_t i = 0; i < count; ++i) target.store_float(0, i, source.load_float(0, i));
  }
};

}  // namespace turnout::gemm
