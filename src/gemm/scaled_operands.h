// The operands of a scaled product, as the CPU and portable backends read them.
#pragma once

#include <cstdint>

#include "gemm/operands.h"
#include "gemm/scaled.h"

namespace turnout::gemm {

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

TURNOUT_HOST_DEVICE ScaledMatrix with_scales(const Matrix& values, const Scales& scales, int32_t group) {
  return {values, scales.values ? scales.values[group] : Matrix{}, scales.line_run, scales.depth_run};
}

// The same product, with x and y swapped if that makes out's rows contiguous.
inline ScaledGroupProduct orient(const ScaledGroupProduct& product) {
  if (product.out.first.row_stride >= product.out.first.col_stride) return product;
  return {.groups = product.groups,
          .first_blocks = product.first_blocks,
          .x = product.y,
          .x_scales = product.y_scales,
          .y = product.x,
          .y_scales = product.x_scales,
          .out = product.out.transposed(),
          .accumulate = product.accumulate};
}

}  // namespace turnout::gemm
