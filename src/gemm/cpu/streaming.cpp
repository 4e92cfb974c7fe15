#include "gemm/cpu/streaming.h"

#include <array>

#include "gemm/cpu/blocks.h"

namespace turnout::gemm::cpu {
namespace {

// Contiguous lines of the weight that are read side by side. They stay in cache while each row of `a` uses
// them.
constexpr int kLines = 8;
constexpr int kLanes = 16;

// accumulators[i] += the sum over the lines of factors[line] * w[line][i].
template <typename T, int kCount>
TURNOUT_CPU_CLONES void add_scaled_lines(const float* __restrict factors, const T* __restrict w,
                                         int64_t stride, int64_t length, float* __restrict accumulators) {
#pragma omp simd
  for (int64_t i = 0; i < length; ++i) {
    float sum = 0.0F;
#pragma GCC unroll kLines
    for (int line = 0; line < kCount; ++line) sum += factors[line] * to_float(w[line * stride + i]);
    accumulators[i] += sum;
  }
}

// accumulators[line] += the dot product of `values` and w[line]. Term i goes to lane i % kLanes, which fixes
// the order.
template <typename T, int kCount>
TURNOUT_CPU_CLONES void add_dot_products(const float* __restrict values, const T* __restrict w,
                                         int64_t stride, int64_t length, float* __restrict accumulators) {
  std::array<std::array<float, kLanes>, kCount> lanes{};
  const int64_t whole = length - length % kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll kLines
      for (int line = 0; line < kCount; ++line) {
        lanes[line][lane] += values[i + lane] * to_float(w[line * stride + i + lane]);
      }
    }
  }
#pragma GCC unroll kLines
  for (int line = 0; line < kCount; ++line) {
    const std::array<float, kLanes>& all = lanes[line];
    std::array<float, 4> four{};
#pragma omp simd
    for (int lane = 0; lane < 4; ++lane)
      four[lane] = (all[lane] + all[lane + 8]) + (all[lane + 4] + all[lane + 12]);
    float sum = (four[0] + four[2]) + (four[1] + four[3]);
    for (int64_t i = whole; i < length; ++i) sum += values[i] * to_float(w[line * stride + i]);
    accumulators[line] += sum;
  }
}

// Applies kCount lines of the weight, from line `first` on, to every row.
template <typename T, int kCount>
void apply_lines(const Matrix& a, const Matrix& lines, int64_t first, bool are_columns, const Matrix& c) {
  const T* w = lines.at<T>(0);
  for (int64_t row = 0; row < a.rows; ++row) {
    if (are_columns) {
      add_dot_products<T, kCount>(a.at<float>(row), w, lines.row_stride, lines.cols, c.at<float>(row, first));
    } else {
      add_scaled_lines<T, kCount>(a.at<float>(row, first), w, lines.row_stride, lines.cols, c.at<float>(row));
    }
  }
}

}  // namespace

void stream_multiply(const Matrix& a, const Matrix& w, const Matrix& c) {
  thread_local Buffer buffer;
  const bool are_columns = w.row_stride == 1;
  const Matrix all = are_columns ? w.transposed() : w;
  for (int64_t first = 0, count = 0; first < all.rows; first += count) {
    count = first + kLines <= all.rows ? kLines : 1;
    Matrix lines = block(all, {first, count}, {0, all.cols});
    // Several rows share one conversion.
    if (a.rows > 1 && w.dtype != DType::kFloat32)
      lines = float_rows({lines}, {0, count}, {0, all.cols}, buffer);
    dispatch_float(lines.dtype, [&]<typename T>() {
      (count == kLines ? apply_lines<T, kLines> : apply_lines<T, 1>)(a, lines, first, are_columns, c);
    });
  }
}

}  // namespace turnout::gemm::cpu
