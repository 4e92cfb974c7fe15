// The operands of a product, as the backends read them.
#pragma once

#include <cstdint>
#include <utility>

#include "gemm/problem.h"

namespace turnout::gemm {

// What every backend takes: one product of plain values or FP8 codes. A main loop that scales its steps
// neither gathers nor activates, and has no further term.
inline bool is_basic(const Problem& product) {
  if (product.has_quantized_operand() || product.next != nullptr || product.last_out || product.b.gathered)
    return false;
  if (product.kind == Kind::kWgrad && product.b.matrix().cols != product.output_width()) return false;
  const bool stores = product.only_stores();
  if (product.scales_steps()) return stores && !product.a.gathered && !product.second.b && !product.adapter;
  return stores || product.activation_type() == product.a.dtype();
}

// What every kernel needs that dequantizes weights in registers: weights in any format, and plain 16-bit
// rows. These kernels apply every float32 scale in float32, and a row's bits never depend on the other rows.
inline bool has_packed_weights(const Problem& product) {
  const Operand& a = product.a;
  return product.b.quantized != nullptr && a.quantized == nullptr && !a.scales && size_of(a.dtype()) == 2 &&
         (product.only_stores() || product.activation_type() == a.dtype()) && product.groups.count > 0 &&
         product.groups.rows > 0 && a.matrix().cols > 0 && product.output_width() > 0;
}

// What those for few rows take.
inline bool is_packed(const Problem& product) {
  return product.kind == Kind::kFprop && product.b.transposed && has_packed_weights(product);
}

// What a kernel needs of a product to run its `next` in the same launch.
inline bool can_overlap_next(const Problem& product) {
  return product.a.gathered && product.groups.progress != nullptr && !product.epilogue.zero_fill &&
         !product.next->epilogue.zero_fill;
}

// The same wgrad, for the transposes of its results. Factors stay with b.
inline Problem transposed(Problem wgrad) {
  const bool scales_steps = wgrad.scales_steps();
  std::swap(wgrad.a, wgrad.b);
  if (!scales_steps) std::swap(wgrad.a.scales, wgrad.b.scales);
  wgrad.out.data = wgrad.out.data.transposed();
  return wgrad;
}

// A wgrad, transposed if that makes out's rows contiguous.
inline Problem oriented(const Problem& wgrad) {
  const Matrix& out = wgrad.out.matrix();
  return out.row_stride < out.col_stride ? transposed(wgrad) : wgrad;
}

// A matrix indexed by sorted row, whether or not it is gathered.
struct SortedRows {
  Matrix matrix;
  bool gather = false;
  RowSlots slots;

  TURNOUT_HOST_DEVICE int32_t source_row(int32_t row) const { return gather ? slots.token(row) : row; }
};

TURNOUT_HOST_DEVICE SortedRows sorted_rows(const Problem& product, const Operand& operand) {
  return {operand.matrix(), operand.gathered, product.slots};
}

// The rows that the first or the second weight multiplies.
TURNOUT_HOST_DEVICE SortedRows segment_rows(const Problem& product, bool second) {
  const int64_t depth = product.b.matrix().rows;
  return {product.a.matrix().columns(second ? depth : 0, depth), product.a.gathered, product.slots};
}

// Columns past the end get the last one's.
TURNOUT_HOST_DEVICE float column_factor(const Problem& product, int32_t group, int64_t col) {
  return *product.b.scales.at(group, static_cast<int32_t>(min_of(col, product.product_width() - 1)), 0);
}

// One group's operand, [lines, depth] unless it is transposed. Blocks of row_run x col_run share a scale.
struct ScaledMatrix {
  Matrix values;
  Matrix scales;  // optional
  int32_t row_run;
  int32_t col_run;

  TURNOUT_HOST_DEVICE ScaledMatrix transposed() const {
    return {values.transposed(), scales.transposed(), col_run, row_run};
  }

  TURNOUT_HOST_DEVICE float scale(int32_t row, int32_t col) const {
    return scales ? *scales.at<float>(row / row_run, col / col_run) : 1.0F;
  }

  // How many of the `most` columns from `col` on have that column's scales.
  TURNOUT_HOST_DEVICE int32_t columns_alike(int32_t col, int32_t most) const {
    return scales && scales.col_stride != 0 ? min_of(col_run - col % col_run, most) : most;
  }
};

// `by_columns` says that the operand's lines are its columns, as in all but the `a` of an fprop or a dgrad.
TURNOUT_HOST_DEVICE ScaledMatrix scaled_lines(const Operand& operand, int32_t group, bool by_columns) {
  const Scales& scales = operand.scales;
  return {by_columns ? operand.data[group].transposed() : operand.data[group],
          scales ? scales.values[group] : Matrix{}, scales.line_run, scales.depth_run};
}

}  // namespace turnout::gemm
