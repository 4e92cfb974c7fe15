// The products that sum over a group's rows.
#include <span>
#include <utility>
#include <vector>

#include "gemm/cpu/avx512.h"
#include "gemm/cpu/backend.h"
#include "gemm/cpu/blas.h"
#include "gemm/cpu/decoding.h"
#include "gemm/cpu/tiles.h"

namespace turnout::gemm::cpu {
namespace {

// A long sum is taken in runs of this many rows, which keeps its rounding error small.
constexpr int64_t kRowsPerPartialSum = 64;

// Each group computes `rows` rows of its own.
std::vector<GroupWork> work_of(const GroupTable& table, int64_t rows) {
  std::vector<GroupWork> groups;
  for (const GroupSpan& span : std::span(table.spans, table.count))
    groups.push_back({span, {0, rows}, span.rows});
  return groups;
}

// The two float32 matrices whose product is the share of a tile that some rows have, counted from the group's
// first.
std::pair<Matrix, Matrix> floats_of(const Problem& product, const Tile& tile, Range rows) {
  thread_local Buffer left;
  thread_local Buffer right;
  const int32_t group = tile.span.group;
  if (!product.scales_steps()) {
    rows.begin += tile.span.begin;
    return {float_rows(sorted_rows(product, product.a), rows, tile.rows, left).transposed(),
            float_rows(sorted_rows(product, product.b), rows, tile.cols, right)};
  }
  rows.begin += int64_t{kScaleBlock} * product.first_blocks[group];
  return {decode(scaled_lines(product.a, group, true), tile.rows, rows, left),
          decode(scaled_lines(product.b, group, true), tile.cols, rows, right).transposed()};
}

void multiply_tile(const Problem& product, const Tile& tile) {
  thread_local Buffer accumulators_buffer;
  const bool accumulate = product.epilogue.accumulate;
  const bool has_factor = product.b.scales && !product.scales_steps();
  const Matrix out = block(product.out.data[tile.span.group], tile.rows, tile.cols);
  if (tile.span.rows == 0) {
    if (!accumulate) fill_zero(out);
    return;
  }
  const bool in_place = blas_can_write(out) && !has_factor;
  const Matrix accumulators = in_place ? out : accumulators_buffer.matrix(out.rows, out.cols);
  for (const Range rows : split({0, tile.span.rows}, kMaxDepth)) {
    const auto [left, right] = floats_of(product, tile, rows);
    multiply_floats(left, right, accumulators, rows.begin > 0 || (accumulate && in_place));
  }
  if (in_place) return;
  const std::vector<float> factors(has_factor ? out.cols : 0,
                                   has_factor ? column_factor(product, tile.span.group, 0) : 1.0F);
  for (int64_t row = 0; row < out.rows; ++row) {
    scale_row(factors.data(), std::ssize(factors), accumulators.at<float>(row));
    if (accumulate) add_row(out, row, {0, out.cols}, 1.0F, accumulators.at<float>(row));
    store_row(accumulators.at<float>(row), out, row, {0, out.cols});
  }
}

void sum_tile(const Problem& product, const Tile& tile) {
  thread_local Buffer buffer;
  const SortedRows y = sorted_rows(product, product.a);
  const Range all{0, tile.cols.size};
  const Matrix both = buffer.matrix(2, all.size);
  const Matrix partial = block(both, {1, 1}, all);
  fill_zero(both);
  for (const Range rows : split({tile.span.begin, tile.span.rows}, kRowsPerPartialSum)) {
    for (auto row = static_cast<int32_t>(rows.begin); row < rows.end(); ++row) {
      add_row(y.matrix, y.source_row(row), tile.cols, product.slots.weight(row), partial.at<float>(0));
    }
    add_row(partial, 0, all, 1.0F, both.at<float>(0));
    fill_zero(partial);
  }
  store_row(both.at<float>(0), product.out.matrix(), tile.span.group, tile.cols);
}

}  // namespace

void run_wgrad(const Problem& given) {
  const Problem product = oriented(given);
  prefer_huge_pages(product.out.data);
  for_each_tile(work_of(product.groups, product.out.matrix().rows), product.output_width(),
                [&](const Tile& tile) { multiply_tile(product, tile); });
}

void run_bgrad(const Problem& product) {
  for_each_tile(work_of(product.groups, 1), product.output_width(),
                [&](const Tile& tile) { sum_tile(product, tile); });
}

}  // namespace turnout::gemm::cpu
