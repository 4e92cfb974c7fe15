#include <span>
#include <vector>

#include "core/parallel.h"
#include "gemm/cpu/avx512.h"
#include "gemm/cpu/backend.h"
#include "gemm/cpu/blas.h"
#include "gemm/cpu/decoding.h"
#include "gemm/cpu/epilogues.h"
#include "gemm/cpu/streaming.h"

namespace turnout::gemm::cpu {
namespace {

// Columns of a scaled weight that are decoded at a time, which keeps them in the second-level cache.
constexpr int64_t kDecodedCols = 128;
constexpr int64_t kZerosPerRun = int64_t{1} << 16;

// The weight in float32, in its own stride order.
Matrix widen(const Matrix& w, Buffer& buffer) {
  if (w.row_stride < w.col_stride) return widen(w.transposed(), buffer).transposed();
  return float_rows({w}, {0, w.rows}, {0, w.cols}, buffer);
}

// c = a w, or c += a w.
void multiply(const Matrix& a, const Matrix& w, const Matrix& c, bool accumulate, bool batch_invariant) {
  thread_local Buffer buffer;
  if (a.rows > kMaxStreamedRows && !batch_invariant) {
    return multiply_floats(a, blas_can_read(w) ? w : widen(w, buffer), c, accumulate);
  }
  if (!accumulate) fill_zero(c);
  stream_multiply(a, can_stream(w) ? w : widen(w, buffer), c);
}

// The weight columns of a tile, as blocks whose products lie side by side.
std::vector<Matrix> weight_blocks(const RowProduct& product, const Matrix& w, const Tile& tile) {
  const auto [begin, size] = tile.cols;
  if (!multiplies_pairs(product)) return {w.columns(begin, size)};
  if (product.second_w)
    return {w.columns(begin, size), product.second_w[tile.span.group].columns(begin, size)};
  if (product.activation.interleaved || size == product.out.cols) return {w.columns(2 * begin, 2 * size)};
  return {w.columns(begin, size), w.columns(product.out.cols + begin, size)};
}

// Multiplies by `w` the columns of x from `first` on. Those after the first add to the sums.
void multiply_tile(const RowProduct& product, const Tile& tile, const Matrix& w, int64_t first,
                   const Matrix& sums) {
  thread_local Buffer buffer;
  const std::vector<Matrix> blocks = weight_blocks(product, w, tile);
  for (const Range depth : split({0, w.rows}, kMaxDepth, kDotColumns)) {
    const Range inputs{first + depth.begin, depth.size};
    const Matrix a = float_rows({product.x, product.gather, product.slots}, tile.rows, inputs, buffer);
    int64_t col = 0;
    for (const Matrix& part : blocks) {
      multiply(a, block(part, depth, {0, part.cols}), sums.columns(col, part.cols), inputs.begin > 0,
               product.batch_invariant);
      col += part.cols;
    }
  }
}

void compute_tile(const RowProduct& product, const Tile& tile) {
  thread_local Buffer buffer;
  const bool stores = product.epilogue == Epilogue::kStore;
  const Matrix sums =
      stores && blas_can_write(product.out)
          ? block(product.out, tile.rows, tile.cols)
          : buffer.matrix(tile.rows.size, tile.cols.size * (multiplies_pairs(product) ? 2 : 1));
  const Matrix w = product.w[tile.span.group];
  if (w.rows == 0) fill_zero(sums);
  multiply_tile(product, tile, w, 0, sums);
  if (stores && product.second_w)
    multiply_tile(product, tile, product.second_w[tile.span.group], w.rows, sums);
  finish_tile(product, tile, sums);
}

void compute_scaled_tile(const ScaledRowProduct& product, const Tile& tile) {
  thread_local Buffer x_buffer;
  thread_local Buffer w_buffer;
  thread_local Buffer sums_buffer;
  const int32_t group = tile.span.group;
  const ScaledMatrix x = with_scales(product.x, product.x_scales, group);
  const ScaledMatrix w = with_scales(product.w[group].transposed(), product.w_scales, group).transposed();
  const Matrix sums = sums_buffer.matrix(tile.rows.size, tile.cols.size);
  fill_zero(sums);
  for (const Range depth : split({0, product.x.cols}, kMaxDepth, kScaleBlock)) {
    const Matrix a = decode_rows(x, tile.rows, depth, x_buffer);
    for (const Range cols : split(tile.cols, kDecodedCols, kDecodedCols)) {
      const Matrix b = decode(w, depth, cols, w_buffer);
      const Matrix c = sums.columns(cols.begin - tile.cols.begin, cols.size);
      // Both keep a row's bits apart from the other rows, which BLAS does not promise.
      if (!avx512_multiply(a, b, c, true)) stream_multiply(a, b, c);
    }
  }
  for (int64_t i = 0; i < tile.rows.size && product.accumulate; ++i) {
    add_row(product.out, tile.rows.begin + i, tile.cols, 1.0F, sums.at<float>(i));
  }
  finish_tile({.bias = product.bias, .out = product.out}, tile, sums);
}

void zero_rows(const Matrix& out, Range rows) {
  parallel_for(rows.size, kZerosPerRun / out.cols, [&](int64_t begin, int64_t end) {
    fill_zero(block(out, {rows.begin + begin, end - begin}, {0, out.cols}));
  });
}

void zero_other_rows(const Matrix& out, const GroupSummary& summary) {
  zero_rows(out, {0, summary.begin});
  zero_rows(out, {summary.end, out.rows - summary.end});
}

std::vector<GroupWork> work_of(const GroupTable& table, int64_t depth) {
  std::vector<GroupWork> groups;
  for (const GroupSpan& span : std::span(table.spans, table.summary->occupied)) {
    groups.push_back({span, {span.begin, span.rows}, depth});
  }
  return groups;
}

void prefer_huge_outputs(const RowProduct& product) {
  prefer_huge_pages({product.out, 1});
  prefer_huge_pages(
      {product.epilogue == Epilogue::kActivate ? product.preactivation : product.grad_preactivation, 1});
}

}  // namespace

void run(const RowProduct& product) {
  prefer_huge_outputs(product);
  if (product.zero_fill) zero_other_rows(product.out, *product.groups.summary);
  for_each_tile(work_of(product.groups, product.x.cols), output_width(product),
                [&](const Tile& tile) { compute_tile(product, tile); });
}

void run(const ScaledRowProduct& product) {
  prefer_huge_pages({product.out, 1});
  if (product.zero_fill) zero_other_rows(product.out, *product.groups.summary);
  for_each_tile(work_of(product.groups, product.x.cols), product.out.cols,
                [&](const Tile& tile) { compute_scaled_tile(product, tile); });
}

void run_epilogue(const RowProduct& product, const Matrix& sums) {
  prefer_huge_outputs(product);
  for_each_tile(work_of(product.groups, 0), output_width(product),
                [&](const Tile& tile) { finish_stored_tile(product, tile, sums); });
}

}  // namespace turnout::gemm::cpu
