// The operands of a product, as the CPU and portable backends read them.
#pragma once

#include <cstdint>

#include "gemm/products.h"

namespace turnout::gemm {

// A matrix indexed by sorted row, whether or not it is gathered.
struct SortedRows {
  Matrix matrix;
  bool gather = false;
  RowSlots slots;

  TURNOUT_HOST_DEVICE int32_t source_row(int32_t row) const { return gather ? slots.token(row) : row; }
};

// A GroupProduct as out[g] = left[rows of g]^T right[rows of g], transposed if that makes out's rows
// contiguous.
struct OrientedProduct {
  SortedRows left;
  SortedRows right;
  MatrixStack out;
};

inline OrientedProduct orient(const GroupProduct& product) {
  const SortedRows x{product.x, product.gather, product.slots};
  const SortedRows y{product.y};
  if (product.out.first.row_stride < product.out.first.col_stride) return {y, x, product.out.transposed()};
  return {x, y, product.out};
}

// The n of a RowProduct.
TURNOUT_HOST_DEVICE int64_t output_width(const RowProduct& product) {
  return product.epilogue == Epilogue::kActivateGrad ? product.w.first.cols : product.out.cols;
}

// Whether each output column comes from two columns of the product, a gate and an up.
TURNOUT_HOST_DEVICE bool multiplies_pairs(const RowProduct& product) {
  return product.epilogue == Epilogue::kActivate && product.activation.gated;
}

// The columns of p.
TURNOUT_HOST_DEVICE int64_t sums_width(const RowProduct& product) {
  return output_width(product) * (multiplies_pairs(product) ? 2 : 1);
}

// The factor of each column of a group's p.
class ColumnFactors {
 public:
  TURNOUT_HOST_DEVICE ColumnFactors(const RowProduct& product, int32_t group)
      : factors_(product.factors.at<float>(group)),
        stride_(product.factors.col_stride),
        columns_(static_cast<uint32_t>(sums_width(product))),
        run_(ceil_div(columns_, static_cast<uint32_t>(product.factors.cols))) {}

  // Columns past the end get the last one's.
  TURNOUT_HOST_DEVICE float operator[](int64_t col) const {
    return factors_[min_of(static_cast<uint32_t>(col), columns_ - 1) / run_ * stride_];
  }

 private:
  const float* factors_;
  int64_t stride_;
  uint32_t columns_;
  uint32_t run_;
};

}  // namespace turnout::gemm
