// The batched product on the CPU: tiles of the result in parallel, each summed in float32.
#include <vector>

#include "gemm/batched/product.h"
#include "gemm/cpu/avx512.h"
#include "gemm/cpu/streaming.h"
#include "gemm/cpu/tiles.h"

namespace turnout::gemm::batched {
namespace {

// Float32 [lines, depth], in the operand's own stride order.
Matrix floats_of(const Operand& operand, int64_t batch, Range lines, Range depth, cpu::Buffer& buffer) {
  const SortedRows stored{operand.stored[batch]};
  if (operand.transposed) return cpu::float_rows(stored, depth, lines, buffer).transposed();
  return cpu::float_rows(stored, lines, depth, buffer);
}

void sum_tile(const Product& product, const cpu::Tile& tile, const Matrix& accumulators) {
  thread_local cpu::Buffer left_buffer;
  thread_local cpu::Buffer right_buffer;
  const int64_t batch = tile.span.group;
  const bool streams = accumulators.rows <= cpu::kMaxStreamedRows && !product.left.transposed;
  if (streams) cpu::fill_zero(accumulators);
  for (const Range depth : cpu::split({0, product.depth()}, cpu::kMaxDepth, kDotColumns)) {
    const Matrix left = floats_of(product.left, batch, tile.rows, depth, left_buffer);
    if (streams) {
      const Matrix right = block(product.right.matrices()[batch], tile.cols, depth);
      cpu::stream_multiply(left, right.transposed(), accumulators);
    } else {
      const Matrix right = floats_of(product.right, batch, tile.cols, depth, right_buffer);
      cpu::multiply_floats(left, right.transposed(), accumulators, depth.begin > 0);
    }
  }
}

void compute_tile(const Product& product, const cpu::Tile& tile) {
  thread_local cpu::Buffer buffer;
  const Matrix accumulators = buffer.matrix(tile.rows.size, tile.cols.size);
  sum_tile(product, tile, accumulators);
  for (int64_t row = 0; row < accumulators.rows; ++row) {
    auto* values = accumulators.at<float>(row);
    for (int64_t col = 0; col < accumulators.cols && product.alpha != 1; ++col) values[col] *= product.alpha;
    if (product.c)
      cpu::add_row(product.c[tile.span.group], tile.rows.begin + row, tile.cols, product.beta, values);
    cpu::store_row(values, product.out[tile.span.group], tile.rows.begin + row, tile.cols);
  }
}

}  // namespace

void run_on_cpu(const Product& product) {
  const Matrix& out = product.out.first;
  std::vector<cpu::GroupWork> batches;
  batches.reserve(product.out.count);
  for (int32_t batch = 0; batch < product.out.count; ++batch)
    batches.push_back({{batch, 0, 0}, {0, out.rows}, product.depth()});
  cpu::for_each_tile(batches, out.cols, [&](const cpu::Tile& tile) { compute_tile(product, tile); });
}

}  // namespace turnout::gemm::batched
