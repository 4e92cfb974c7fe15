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

struct Destination {
  MatrixStack out;
  Matrix factors;
  bool accumulate;
};

// operands(tile, some rows counted from the group's first, two buffers) returns the two float32 matrices
// whose product is those rows' share of the tile.
template <typename Operands>
void multiply_tile(const Destination& to, const Tile& tile, Operands operands) {
  thread_local Buffer left_buffer;
  thread_local Buffer right_buffer;
  thread_local Buffer sums_buffer;
  const Matrix out = block(to.out[tile.span.group], tile.rows, tile.cols);
  if (tile.span.rows == 0) {
    if (!to.accumulate) fill_zero(out);
    return;
  }
  const bool in_place = blas_can_write(out) && !to.factors;
  const Matrix sums = in_place ? out : sums_buffer.matrix(out.rows, out.cols);
  for (const Range rows : split({0, tile.span.rows}, kMaxDepth)) {
    const auto [left, right] = operands(tile, rows, left_buffer, right_buffer);
    multiply_floats(left, right, sums, rows.begin > 0 || (to.accumulate && in_place));
  }
  if (in_place) return;
  const std::vector<float> factors(to.factors ? out.cols : 0,
                                   to.factors ? *to.factors.at<float>(tile.span.group) : 1.0F);
  for (int64_t row = 0; row < out.rows; ++row) {
    scale_row(factors.data(), std::ssize(factors), sums.at<float>(row));
    if (to.accumulate) add_row(out, row, {0, out.cols}, 1.0F, sums.at<float>(row));
    store_row(sums.at<float>(row), out, row, {0, out.cols});
  }
}

template <typename Operands>
void multiply_groups(const GroupTable& groups, const Destination& to, Operands operands) {
  prefer_huge_pages(to.out);
  for_each_tile(work_of(groups, to.out.first.rows), to.out.first.cols,
                [&](const Tile& tile) { multiply_tile(to, tile, operands); });
}

void sum_tile(const GroupSum& sum, const Tile& tile) {
  thread_local Buffer buffer;
  const SortedRows y{sum.y, sum.gather, sum.slots};
  const Range all{0, tile.cols.size};
  const Matrix both = buffer.matrix(2, all.size);
  const Matrix partial = block(both, {1, 1}, all);
  fill_zero(both);
  for (const Range rows : split({tile.span.begin, tile.span.rows}, kRowsPerPartialSum)) {
    for (auto row = static_cast<int32_t>(rows.begin); row < rows.end(); ++row) {
      add_row(y.matrix, y.source_row(row), tile.cols, sum.slots.weight(row), partial.at<float>(0));
    }
    add_row(partial, 0, all, 1.0F, both.at<float>(0));
    fill_zero(partial);
  }
  store_row(both.at<float>(0), sum.out, tile.span.group, tile.cols);
}

}  // namespace

void run(const GroupProduct& product) {
  const OrientedProduct oriented = orient(product);
  const auto operands = [&](const Tile& tile, Range rows, Buffer& left, Buffer& right) {
    rows.begin += tile.span.begin;
    return std::pair(float_rows(oriented.left, rows, tile.rows, left).transposed(),
                     float_rows(oriented.right, rows, tile.cols, right));
  };
  multiply_groups(product.groups, {oriented.out, product.factors, product.accumulate}, operands);
}

void run(const ScaledGroupProduct& product) {
  const ScaledGroupProduct oriented = orient(product);
  const auto operands = [&](const Tile& tile, Range depth, Buffer& left, Buffer& right) {
    const int32_t group = tile.span.group;
    depth.begin += int64_t{kScaleBlock} * product.first_blocks[group];
    return std::pair(
        decode(with_scales(oriented.x, oriented.x_scales, group), tile.rows, depth, left),
        decode(with_scales(oriented.y, oriented.y_scales, group), tile.cols, depth, right).transposed());
  };
  multiply_groups(product.groups, {.out = oriented.out, .accumulate = product.accumulate}, operands);
}

void run(const GroupSum& sum) {
  for_each_tile(work_of(sum.groups, 1), sum.out.cols, [&](const Tile& tile) { sum_tile(sum, tile); });
}

}  // namespace turnout::gemm::cpu
