// A product as the portable kernels read it: a sum of terms, each of a left and a right operand.
//
// An operand keeps the order of global memory all the way into shared memory. It lies *by line* if the depth
// of a line is contiguous, and otherwise *by depth*. Either way, what is contiguous is a *run*.
#pragma once

#include <cstdint>

#include "gemm/operands.h"
#include "gemm/sm80/tiling.h"

namespace turnout::gemm::sm80 {

enum class Order : uint8_t { kByLine, kByDepth };

struct Source {
  MatrixStack runs;       // [groups, runs, elements of a run]
  bool gathered = false;  // run r is run slots.token(r) of these

  TURNOUT_HOST_DEVICE int32_t lines(Order order) const {
    return static_cast<int32_t>(order == Order::kByLine ? runs.first.rows : runs.first.cols);
  }

  // Whether it consists of aligned chunks of 16 bytes, and a run's offset is a product of two 32-bit numbers.
  bool is_regular() const {
    const Matrix& first = runs.first;
    const int64_t size = size_of(first.dtype);
    return first.rows_aligned() && first.cols * size % 16 == 0 && runs.stride * size % 16 == 0 &&
           first.row_stride > 0 && first.row_stride * size <= UINT32_MAX;
  }
};

struct Term {
  Source left;
  // For the two halves of a tile's columns, both from the tile's first line on: the gates and their ups, or
  // else the same operand without its first lines.
  Source right[2];
  Order right_order;
  bool regular;  // and so are its operands, and no scale changes within a step

  static Term of(const Source& left, const Source& first, const Source& second, Order order) {
    return {left, {first, second}, order, left.is_regular() && first.is_regular() && second.is_regular()};
  }
};

// Of `right`, which is [groups, depth, lines].
inline Source in_order(const MatrixStack& right, Order order, bool gathered = false) {
  return {order == Order::kByLine ? right.transposed() : right, gathered};
}

inline Order order_of(const MatrixStack& right) {
  // FP8 fragments cannot be transposed on their way out of shared memory.
  const bool by_line = right.first.row_stride < right.first.col_stride || size_of(right.first.dtype) == 1;
  return by_line ? Order::kByLine : Order::kByDepth;
}

inline Term plain_term(const Source& left, const Operand& right, Order order, int half_cols) {
  const MatrixStack rest = right.data.columns(half_cols, right.matrix().cols - half_cols);
  return Term::of(left, in_order(right.data, order, right.gathered), in_order(rest, order, right.gathered),
                  order);
}

// Whether a tile has gates in the first half of its columns, and their ups in the second.
TURNOUT_HOST_DEVICE bool pairs_halves(const Problem& product) {
  return product.multiplies_pairs() && !product.epilogue.activation.interleaved;
}

// A term of an fprop or a dgrad. `up` is given if `right` has only the gates.
inline Term row_term(const Problem& product, const SortedRows& rows, const Operand& right, const Operand& up,
                     int half_cols) {
  const Source left{{rows.matrix, 1, 0}, rows.gather};
  const Order order = order_of(right.data);
  if (!pairs_halves(product)) return plain_term(left, right, order, half_cols);
  const int64_t width = product.output_width();
  return Term::of(left, in_order(right.data.columns(0, width), order),
                  in_order(up ? up.data : right.data.columns(width, width), order), order);
}

struct Terms {
  Term all[3];
  int32_t own = 1;    // the product's own come first
  int32_t count = 1;  // with an adapter's
};

inline Terms terms_without_scales(const Problem& product, int half_cols) {
  if (product.kind == Kind::kWgrad) {
    const Order order = product.scales_steps() ? Order::kByLine : Order::kByDepth;
    return {{plain_term(in_order(product.a.data, order, product.a.gathered), product.b, order, half_cols)}};
  }
  const Operand up = product.adds_second() ? Operand{} : product.second.b;
  Terms terms{{row_term(product, segment_rows(product, false), product.b, up, half_cols)}};
  if (product.adds_second())
    terms.all[terms.own++] = row_term(product, segment_rows(product, true), product.second.b, {}, half_cols);
  terms.count = terms.own;
  if (product.adapter) {
    terms.all[terms.count++] =
        row_term(product, sorted_rows(product, product.adapter.a), product.adapter.b, {}, half_cols);
  }
  return terms;
}

inline Terms terms_of(const Problem& product, int half_cols) {
  const auto changes_within_a_step = [&](const Scales& scales) {
    return scales && scales.values.first.col_stride != 0 &&
           scales.depth_run % (kStepBytes / size_of(product.a.dtype())) != 0;
  };
  Terms terms = terms_without_scales(product, half_cols);
  if (product.scales_steps() &&
      (changes_within_a_step(product.a.scales) || changes_within_a_step(product.b.scales)))
    terms.all[0].regular = false;
  return terms;
}

}  // namespace turnout::gemm::sm80
