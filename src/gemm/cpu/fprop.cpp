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
Matrix as_float32(const Matrix& w, Buffer& buffer) {
  if (w.row_stride < w.col_stride) return as_float32(w.transposed(), buffer).transposed();
  return float_rows({w}, {0, w.rows}, {0, w.cols}, buffer);
}

// c = a w, or c += a w.
void multiply(const Matrix& a, const Matrix& w, const Matrix& c, bool accumulate, bool batch_invariant) {
  thread_local Buffer buffer;
  if (a.rows > kMaxStreamedRows && !batch_invariant) {
    return multiply_floats(a, blas_can_read(w) ? w : as_float32(w, buffer), c, accumulate);
  }
  if (!accumulate) fill_zero(c);
  stream_multiply(a, can_stream(w) ? w : as_float32(w, buffer), c);
}

// The weight columns of a tile, as blocks whose products lie side by side.
std::vector<Matrix> weight_blocks(const Problem& product, const Matrix& w, const Tile& tile) {
  const auto [begin, size] = tile.cols;
  const int64_t width = product.output_width();
  if (!product.multiplies_pairs()) return {w.columns(begin, size)};
  if (w.cols == width)
    return {w.columns(begin, size), product.second.b.data[tile.span.group].columns(begin, size)};
  if (product.epilogue.activation.interleaved || size == width) return {w.columns(2 * begin, 2 * size)};
  return {w.columns(begin, size), w.columns(width + begin, size)};
}

void multiply_term(const Problem& product, const Tile& tile, const SortedRows& rows, const Operand& weights,
                   bool adds, const Matrix& accumulators) {
  thread_local Buffer buffer;
  const Matrix w = weights.data[tile.span.group];
  const std::vector<Matrix> blocks = weight_blocks(product, w, tile);
  for (const Range depth : split({0, w.rows}, kMaxDepth, kDotColumns)) {
    const Matrix a = float_rows(rows, tile.rows, depth, buffer);
    int64_t col = 0;
    for (const Matrix& part : blocks) {
      multiply(a, block(part, depth, {0, part.cols}), accumulators.columns(col, part.cols),
               adds || depth.begin > 0, product.batch_invariant);
      col += part.cols;
    }
  }
}

void compute_tile(const Problem& product, const Tile& tile) {
  thread_local Buffer buffer;
  const Matrix& out = product.out.matrix();
  const Matrix accumulators =
      product.epilogue.finish == Finish::kStore && blas_can_write(out)
          ? block(out, tile.rows, tile.cols)
          : buffer.matrix(tile.rows.size, tile.cols.size * (product.multiplies_pairs() ? 2 : 1));
  if (product.b.matrix().rows == 0) fill_zero(accumulators);
  if (product.b.quantized != nullptr) {
    multiply_packed(product, tile, accumulators);
  } else {
    multiply_term(product, tile, segment_rows(product, false), product.b, false, accumulators);
  }
  if (product.adds_second())
    multiply_term(product, tile, segment_rows(product, true), product.second.b, true, accumulators);
  apply_factors(product, tile, accumulators);
  if (const Segment& adapter = product.adapter)
    multiply_term(product, tile, sorted_rows(product, adapter.a), adapter.b, true, accumulators);
  finish_tile(product, tile, accumulators);
}

void compute_scaled_tile(const Problem& product, const Tile& tile) {
  thread_local Buffer x_buffer;
  thread_local Buffer w_buffer;
  thread_local Buffer accumulators_buffer;
  const int32_t group = tile.span.group;
  const ScaledMatrix x = scaled_lines(product.a, group, false);
  const ScaledMatrix w = scaled_lines(product.b, group, true).transposed();
  const Matrix accumulators = accumulators_buffer.matrix(tile.rows.size, tile.cols.size);
  fill_zero(accumulators);
  for (const Range depth : split({0, product.a.matrix().cols}, kMaxDepth, kScaleBlock)) {
    const Matrix a = decode_rows(x, tile.rows, depth, x_buffer);
    for (const Range cols : split(tile.cols, kDecodedCols, kDecodedCols)) {
      const Matrix b = decode(w, depth, cols, w_buffer);
      const Matrix c = accumulators.columns(cols.begin - tile.cols.begin, cols.size);
      // Both keep a row's bits apart from the other rows, which BLAS does not promise.
      if (streams_scaled_weights(product, a.rows) || !avx512_multiply(a, b, c, true))
        stream_multiply(a, b, c);
    }
  }
  for (int64_t i = 0; i < tile.rows.size && product.epilogue.accumulate; ++i) {
    add_row(product.out.matrix(), tile.rows.begin + i, tile.cols, 1.0F, accumulators.at<float>(i));
  }
  finish_tile(product, tile, accumulators);
}

void zero_rows(const Matrix& out, Range rows) {
  parallel_for(rows.size, kZerosPerRun / out.cols, [&](int64_t begin, int64_t end) {
    fill_zero(block(out, {rows.begin + begin, end - begin}, {0, out.cols}));
  });
}

std::vector<GroupWork> work_of(const GroupTable& table, int64_t depth) {
  std::vector<GroupWork> groups;
  for (const GroupSpan& span : std::span(table.spans, table.summary->occupied)) {
    groups.push_back({span, {span.begin, span.rows}, depth});
  }
  return groups;
}

}  // namespace

void run(void* /*stream*/, const Problem& product, void* /*workspace*/) {
  if (product.kind == Kind::kWgrad) return run_wgrad(product);
  if (product.kind == Kind::kBgrad) return run_bgrad(product);
  const Epilogue& epilogue = product.epilogue;
  const Matrix& out = product.out.matrix();
  prefer_huge_pages({out, 1});
  prefer_huge_pages(
      {epilogue.finish == Finish::kActivate ? epilogue.preactivation : epilogue.grad_preactivation, 1});
  if (epilogue.zero_fill) {
    const GroupSummary& summary = *product.groups.summary;
    zero_rows(out, {0, summary.begin});
    zero_rows(out, {summary.end, out.rows - summary.end});
  }
  const bool multiplies = product.kind != Kind::kEpilogue;
  const auto body = !multiplies              ? finish_stored_tile
                    : product.scales_steps() ? compute_scaled_tile
                                             : compute_tile;
  for_each_tile(work_of(product.groups, multiplies ? product.a.matrix().cols : 0), product.output_width(),
                [&](const Tile& tile) { body(product, tile); });
}

}  // namespace turnout::gemm::cpu
