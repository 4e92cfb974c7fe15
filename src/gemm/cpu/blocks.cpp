#include "gemm/cpu/blocks.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "gemm/cpu/blas.h"

namespace turnout::gemm::cpu {
namespace {

constexpr int64_t kLineFloats = 16;

// Calls body(i, element i), in a loop that vectorizes if the elements are contiguous.
template <typename T, typename Body>
TURNOUT_CPU_CLONES void visit(T* elements, int64_t stride, int64_t count, Body body) {
  if (stride == 1) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) body(i, elements[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) body(i, elements[i * stride]);
  }
}

template <typename Body>
void visit_row(const Matrix& matrix, int64_t row, Range cols, Body body) {
  dispatch_float(matrix.dtype, [&]<typename T>() {
    visit(matrix.at<T>(row, cols.begin), matrix.col_stride, cols.size, body);
  });
}

// Copying the 16 bits alone, and not the struct around them, is what lets GCC vectorize a store.
template <typename T>
void assign(T& element, float value) {
  if constexpr (std::is_same_v<T, float>) {
    element = value;
  } else {
    element.bits = from_float<T>(value).bits;
  }
}

}  // namespace

std::vector<Range> split(Range whole, int64_t limit, int64_t multiple) {
  std::vector<Range> parts;
  if (whole.size == 0) return parts;
  const int64_t step = round_up(ceil_div(whole.size, ceil_div(whole.size, limit)), multiple);
  for (int64_t begin = whole.begin; begin < whole.end(); begin += step) {
    parts.push_back({begin, std::min(step, whole.end() - begin)});
  }
  return parts;
}

Matrix Buffer::matrix(int64_t rows, int64_t cols) {
  // An odd number of cache lines keeps the rows out of each other's cache sets.
  const int64_t stride = (ceil_div(cols, kLineFloats) | 1) * kLineFloats;
  storage_.resize(std::max<size_t>(storage_.size(), rows * stride + kLineFloats));
  void* data = storage_.data();
  size_t space = storage_.size() * sizeof(float);
  return {std::align(kLineFloats * sizeof(float), 0, data, space), rows, cols, stride, 1, DType::kFloat32};
}

void load_row(const Matrix& from, int64_t row, Range cols, float* to) {
  visit_row(from, row, cols, [to](int64_t i, const auto& element) { to[i] = to_float(element); });
}

void add_row(const Matrix& from, int64_t row, Range cols, float weight, float* accumulators) {
  visit_row(from, row, cols,
            [=](int64_t i, const auto& element) { accumulators[i] += weight * to_float(element); });
}

void store_row(const float* from, const Matrix& to, int64_t row, Range cols) {
  visit_row(to, row, cols, [from](int64_t i, auto& element) { assign(element, from[i]); });
}

void scale_row(const float* factors, int64_t count, float* values) {
  visit(values, 1, count, [factors](int64_t i, float& value) { value *= factors[i]; });
}

void fill_zero(const Matrix& matrix) {
  for (int64_t row = 0; row < matrix.rows; ++row) {
    visit_row(matrix, row, {0, matrix.cols}, [](int64_t /*i*/, auto& element) { assign(element, 0.0F); });
  }
}

void prefer_huge_pages(const MatrixStack& output) {
  constexpr size_t kPageBytes = size_t{2} << 20;
  constexpr size_t kMinPages = 4;
  const Matrix& first = output.first;
  const int64_t elements = output.count * first.rows * first.cols;
  const int64_t last = (output.count - 1) * output.stride + (first.rows - 1) * first.row_stride +
                       (first.cols - 1) * first.col_stride;
  void* begin = first.data;
  size_t bytes = elements * size_of(first.dtype);
  if (last + 1 != elements || std::align(kPageBytes, kMinPages * kPageBytes, begin, bytes) == nullptr) return;
  madvise(begin, bytes / kPageBytes * kPageBytes, MADV_HUGEPAGE);  // a hint, which may be refused
}

Matrix float_rows(const SortedRows& source, Range rows, Range cols, Buffer& buffer) {
  if (!source.gather && blas_can_write(source.matrix)) return block(source.matrix, rows, cols);
  const Matrix copy = buffer.matrix(rows.size, cols.size);
  for (int64_t i = 0; i < rows.size; ++i) {
    load_row(source.matrix, source.source_row(static_cast<int32_t>(rows.begin + i)), cols, copy.at<float>(i));
  }
  return copy;
}

}  // namespace turnout::gemm::cpu
