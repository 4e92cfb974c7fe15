// The small steps around the thin products, for core/each.h.
#pragma once

#include <cstdint>

#include "core/queue.h"
#include "cuda/warp.h"
#include "gemm/thin/pass.h"
#include "quant/words.h"

namespace turnout::gemm::thin {

// dispatch_float, for the device too.
template <typename Body>
TURNOUT_HOST_DEVICE void with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) return body.template operator()<float>();
  if (dtype == DType::kBFloat16) return body.template operator()<BFloat16>();
  body.template operator()<Float16>();
}

template <typename T, int kCount>
struct alignas(min_of<int>(kCount * sizeof(T), 16)) Values {
  T at[kCount];
};

// Deals a caller's [groups, rank, width] to items, for a copy from or to rows of our own. Neighbouring items
// touch neighbouring elements of the caller's, whichever its fastest axis is, and whole sectors of ours.
class RunWalk {
 public:
  static constexpr int kLength = 16;

  struct Run {
    int64_t group;
    int64_t row;
    int64_t first;  // its columns are first + i * step, as far as they exist
    int64_t step;
  };

  RunWalk(const Queue& queue, const MatrixStack& strided, int64_t rank)
      : groups_(strided.count), rank_(rank), spread_(queue.on_gpu ? kWarpSize : 1) {
    const auto stride_of = [](int64_t length, int64_t stride) { return length > 1 ? stride : INT64_MAX; };
    const Matrix& matrix = strided.first;
    const int64_t of_groups = stride_of(strided.count, strided.stride);
    const int64_t of_rows = stride_of(matrix.rows, matrix.row_stride);
    by_columns_ = stride_of(matrix.cols, matrix.col_stride) <= min_of(of_groups, of_rows);
    by_groups_ = !by_columns_ && of_groups < of_rows;
    runs_ = by_columns_ ? ceil_div(matrix.cols, kLength * spread_) * spread_
                        : ceil_div<int64_t>(matrix.cols, kLength);
  }

  int64_t items() const { return groups_ * rank_ * runs_; }

  TURNOUT_HOST_DEVICE Run operator[](int64_t item) const {
    if (by_groups_) return {item % groups_, item / groups_ % rank_, item / groups_ / rank_ * kLength, 1};
    if (!by_columns_) return {item / rank_ / runs_, item % rank_, item / rank_ % runs_ * kLength, 1};
    const int64_t run = item % runs_;
    return {item / runs_ / rank_, item / runs_ % rank_, run / spread_ * spread_ * kLength + run % spread_,
            spread_};
  }

 private:
  int64_t groups_;
  int64_t rank_;
  int64_t spread_;  // items that take turns along a row: a warp's, or on the CPU one
  int64_t runs_;
  bool by_columns_;
  bool by_groups_;
};

using RunValues = Values<float, RunWalk::kLength>;

// Columns that do not exist read as zero.
TURNOUT_HOST_DEVICE RunValues load_run(const Matrix& matrix, const RunWalk::Run& run) {
  RunValues values{};
  with_float_type(matrix.dtype, [&]<typename T>() {
    TURNOUT_UNROLL
    for (int i = 0; i < RunWalk::kLength; ++i) {
      const int64_t col = run.first + i * run.step;
      if (col < matrix.cols) values.at[i] = to_float(*matrix.at<T>(run.row, col));
    }
  });
  return values;
}

TURNOUT_HOST_DEVICE void store_run(const Matrix& matrix, const RunWalk::Run& run, const RunValues& values) {
  with_float_type(matrix.dtype, [&]<typename T>() {
    TURNOUT_UNROLL
    for (int i = 0; i < RunWalk::kLength; ++i) {
      const int64_t col = run.first + i * run.step;
      if (col < matrix.cols) *matrix.at<T>(run.row, col) = from_float<T>(values.at[i]);
    }
  });
}

// Whether a run of our own rows is aligned vectors.
TURNOUT_HOST_DEVICE bool is_whole(const Matrix& matrix, const RunWalk::Run& run) {
  return run.step == 1 && run.first + RunWalk::kLength <= matrix.cols;
}

template <int kCount>
TURNOUT_HOST_DEVICE void store_vector(const Matrix& matrix, int64_t row, int64_t col,
                                      const Values<float, kCount>& values) {
  with_float_type(matrix.dtype, [&]<typename T>() {
    Values<T, kCount> rounded;
    TURNOUT_UNROLL
    for (int i = 0; i < kCount; ++i) rounded.at[i] = from_float<T>(values.at[i]);
    quant::store_aligned(matrix.at<T>(row, col), rounded);
  });
}

// Rows of `to` past those of `from` become zero.
struct PackFactor {
  MatrixStack from;
  MatrixStack to;
  float scale;
  RunWalk walk;

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    const RunWalk::Run run = walk[item];
    RunValues values{};
    if (run.row < from.first.rows) values = load_run(from[run.group], run);
    TURNOUT_UNROLL
    for (float& value : values.at) value *= scale;
    if (is_whole(to.first, run)) return store_vector(to[run.group], run.row, run.first, values);
    store_run(to[run.group], run, values);
  }
};

// Adds up each group's float32 parts. Without `of_groups`, a group has the one of its own index.
struct SumParts {
  MatrixStack parts;
  const PartRange* of_groups;
  MatrixStack to;
  RunWalk walk;

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    const RunWalk::Run run = walk[item];
    const PartRange range =
        of_groups != nullptr ? of_groups[run.group] : PartRange{static_cast<int32_t>(run.group), 1};
    RunValues sums{};
    for (int32_t i = 0; i < range.count; ++i) {
      const Matrix part = parts[range.first + i];
      const RunValues values = is_whole(part, run)
                                   ? quant::load_aligned<RunValues>(part.at<float>(run.row, run.first))
                                   : load_run(part, run);
      TURNOUT_UNROLL
      for (int j = 0; j < RunWalk::kLength; ++j) sums.at[j] += values.at[j];
    }
    store_run(to[run.group], run, sums);
  }
};

// An item is a few values of a row of [rows, rank]. Rows outside the groups are left alone.
struct ThinRows {
  static constexpr int kLength = 4;

  const GroupSummary* summary;
  Matrix matrix;

  int64_t items() const { return matrix.rows * matrix.cols / kLength; }

  // Stores values_of(row, the index of the item's first value).
  template <typename ValuesOf>
  TURNOUT_HOST_DEVICE void fill(int64_t item, ValuesOf&& values_of) const {
    const int64_t row = item * kLength / matrix.cols;
    if (row >= summary->begin && row < summary->end)
      store_vector(matrix, row, item * kLength - row * matrix.cols, values_of(row, item * kLength));
  }
};

struct SumSlices {
  const float* row_sums;
  int32_t slices;
  ThinRows to;

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    using Sums = Values<float, ThinRows::kLength>;
    to.fill(item, [&](int64_t /*row*/, int64_t index) {
      Sums sums{};
      for (int32_t slice = 0; slice < slices; ++slice) {
        const auto values =
            quant::load_aligned<Sums>(row_sums + slice * to.matrix.rows * to.matrix.cols + index);
        TURNOUT_UNROLL
        for (int i = 0; i < ThinRows::kLength; ++i) sums.at[i] += values.at[i];
      }
      return sums;
    });
  }
};

struct WeighRows {
  const void* from;  // lies as `to` does
  RowSlots slots;
  ThinRows to;

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    to.fill(item, [&](int64_t row, int64_t index) {
      const float weight = slots.weight(row);
      Values<float, ThinRows::kLength> weighted;
      with_float_type(to.matrix.dtype, [&]<typename T>() {
        const auto values =
            quant::load_aligned<Values<T, ThinRows::kLength>>(static_cast<const T*>(from) + index);
        TURNOUT_UNROLL
        for (int i = 0; i < ThinRows::kLength; ++i) weighted.at[i] = weight * to_float(values.at[i]);
      });
      return weighted;
    });
  }
};

}  // namespace turnout::gemm::thin
