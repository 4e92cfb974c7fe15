// The steps around a batched product that take each element of the result by itself.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "core/queue.h"
#include "gemm/groups.h"

namespace turnout::gemm::batched {

// out = alpha * s + beta * c, where s is `accumulators`, or else left right^T, or else 0. It finishes
// float32 accumulators, copies, and slowly multiplies what cuBLASLt has no kernel for.
struct Blend {
  static constexpr int kLanes = 128;
  static constexpr int kPerLane = 4;
  static constexpr int kStrip = kLanes * kPerLane;

  MatrixStack out;
  MatrixStack accumulators;
  MatrixStack left;
  MatrixStack right;
  MatrixStack c;
  float alpha = 1;
  float beta = 0;

  TURNOUT_HOST_DEVICE int64_t strips_per_row() const { return ceil_div<int64_t>(out.first.cols, kStrip); }
  int64_t strips() const { return out.count * out.first.rows * strips_per_row(); }

  // A lane takes columns of its strip that are kLanes apart. kMultiplies says that there are no
  // `accumulators`.
  template <bool kMultiplies>
  TURNOUT_HOST_DEVICE void run_lane(int64_t strip, int lane) const {
    const int64_t line = strip / strips_per_row();
    const int64_t batch = line / out.first.rows;
    const int64_t row = line - batch * out.first.rows;
    const int64_t first = (strip - line * strips_per_row()) * kStrip + lane;
    float values[kPerLane] = {};
    TURNOUT_UNROLL
    for (int64_t i = 0; i < kPerLane; ++i) {
      const int64_t col = first + i * kLanes;
      if (col >= out.first.cols) break;
      values[i] = alpha * (kMultiplies ? dot(batch, row, col) : accumulators[batch].load_float(row, col));
      if (c) values[i] += beta * c[batch].load_float(row, col);
    }
    TURNOUT_UNROLL
    for (int64_t i = 0; i < kPerLane; ++i) {
      if (first + i * kLanes < out.first.cols) out[batch].store_float(row, first + i * kLanes, values[i]);
    }
  }

  TURNOUT_HOST_DEVICE float dot(int64_t batch, int64_t row, int64_t col) const {
    constexpr int64_t kRun = 256;  // summing in runs keeps the rounding error of a long sum small
    float total = 0;
    for (int64_t begin = 0; begin < left.first.cols; begin += kRun) {
      float sum = 0;
      for (int64_t i = begin; i < min_of(begin + kRun, left.first.cols); ++i)
        sum += left[batch].load_float(row, i) * right[batch].load_float(col, i);
      total += sum;
    }
    return total;
  }
};

void run(const Queue& queue, const Blend& blend);
void run_on_gpu(void* stream, const Blend& blend);

// Divides the table's rows equally among its groups.
void fill_equal_groups(void* stream, const GroupTable& table);

}  // namespace turnout::gemm::batched
