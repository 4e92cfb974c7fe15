// A product, as the kernels for few rows see it. A column of p is a *line* of a weight. A *channel* has a
// line in each of two *halves*: a gate and its up, or else two columns.
#pragma once

#include "gemm/device/packed/scales.cuh"
#include "gemm/operands.h"

namespace turnout::gemm::packed {

// The host works this out, since short sums leave no time to.
struct Half {
  const uint8_t* codes;
  int64_t group_bytes;
  int64_t line_bytes;
  int32_t first_line;    // for output 0
  int32_t first_column;  // of p, for output 0
  int32_t first_output;  // from that of the channel's first half
  WeightScales scales;
};

struct Product {
  GroupTable groups;
  SortedRows x;
  Matrix out;
  Epilogue epilogue;
  Segment adapter;
  Half halves[2];
  int32_t lines_per_output;  // two if gates and ups are interleaved

  __host__ __device__ __forceinline__ const quant::Format& format() const { return halves[0].scales.format; }
  __device__ __forceinline__ int depth() const { return static_cast<int>(x.matrix.cols); }
};

struct Line {
  int index;
  int column;   // of p
  int output;   // the column of `out`
  bool exists;  // if not, it repeats one that does
};

// `first_output` is that of the channel's first half.
__device__ __forceinline__ Line line_of(const Product& product, int half, int first_output) {
  const Half& own = product.halves[half];
  const int wanted = first_output + own.first_output;
  const int output = min(wanted, static_cast<int>(product.out.cols) - 1);
  const int offset = output * product.lines_per_output;
  return {own.first_line + offset, own.first_column + offset, output, wanted == output};
}

// If the product asks for it. The first `threads` of every block take part.
__device__ __forceinline__ void zero_other_rows(const Product& product, int threads) {
  if (!product.epilogue.zero_fill) return;
  const Matrix& out = product.out;
  const GroupSummary summary = *product.groups.summary;
  for (int64_t i = blockIdx.x; i < summary.other_rows(out.rows); i += gridDim.x) {
#pragma unroll 1
    for (int64_t col = threadIdx.x; col < out.cols; col += threads)
      out.store_float(summary.other_row(i), col, 0);
  }
}

// The most tiles of so many rows that any sizes of the groups could give, if they have `rows` in all.
inline int64_t most_tiles(const GroupTable& groups, int64_t rows, int tile_rows) {
  return (rows + (tile_rows - 1) * min_of<int64_t>(groups.count, rows)) / tile_rows;
}

// 16 for plain weights.
int bits_of(const Operand& weight);
// For an fprop whose weights have contiguous lines. Without gates, a channel's columns lie `distance` apart.
Product describe(const Problem& product, int distance);
// Whether the rows and the codes can be copied in pieces of 16 bytes.
bool is_aligned(const Problem& product);
// Whether so many aligned words hold each line's scales for a step.
bool have_tables(const Problem& product, int words);

}  // namespace turnout::gemm::packed
