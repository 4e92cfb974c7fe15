// The small steps before a grouped product of cuBLASLt, for core/each.h.
#pragma once

#include <cstdint>

#include "cuda/lt/grouped.h"
#include "gemm/problem.h"
#include "quant/words.h"

namespace turnout::gemm::cublaslt {

// An operand or a result as it lies, with contiguous rows. Those are cuBLASLt's columns.
struct Stored {
  MatrixStack values;
  bool ragged = false;  // it is one matrix, of which each group has its rows
  // Of MXFP8: swizzled, with a step for each group or, if it is ragged, for each band.
  const uint8_t* scales = nullptr;
  int64_t scale_step = 0;
  const int32_t* first_bands = nullptr;

  TURNOUT_HOST_DEVICE void list(const GroupSpan& span, int64_t index, const cuda::BlasMatrices& to) const {
    const Matrix matrix = ragged ? values.first.row_range(span.begin, span.rows) : values[span.group];
    to.data[index] = matrix.data;
    to.rows[index] = static_cast<int32_t>(matrix.cols);
    to.cols[index] = static_cast<int32_t>(matrix.rows);
    to.ld[index] = static_cast<int32_t>(matrix.row_stride);
    if (scales != nullptr)
      to.scales[index] = scales + scale_step * (ragged ? first_bands[span.group] : span.group);
  }
};

// Fills the arrays of `blas`. An item is a span.
struct ListGroups {
  GroupTable groups;
  Stored a;
  Stored b;
  Stored d;
  Scales factors;  // optional: one for each group
  float beta;
  cuda::BlasGroups blas;
  float* scalars;  // [2, groups], which the alphas and the betas point to

  TURNOUT_HOST_DEVICE void operator()(int64_t index) const {
    const GroupSpan span = groups.spans[index];
    a.list(span, index, blas.a);
    b.list(span, index, blas.b);
    d.list(span, index, blas.d);
    scalars[index] = factors && span.rows > 0 ? *factors.at(span.group, 0, 0) : 1;
    scalars[groups.count + index] = beta;
    blas.alphas[index] = scalars + index;
    blas.betas[index] = scalars + groups.count + index;
  }
};

// Writes sorted rows in pieces of 16 bytes. An item takes every kItems-th piece of the buffer, so the work is
// even however the groups' sizes differ.
struct FillRows {
  static constexpr int64_t kItems = 1 << 18;

  GroupTable groups;
  Matrix out;
  // Optional, for the rows inside the groups: a row for each token if there are slots, or else for each
  // group.
  Matrix from;
  RowSlots slots;
  bool zero_fill = false;

  TURNOUT_HOST_DEVICE int64_t pieces() const { return out.cols * size_of(out.dtype) / 16; }
  int64_t items() const { return min_of(kItems, out.rows * pieces()); }

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    const GroupSummary summary = *groups.summary;
    if (zero_fill) {
      fill(item, {-1, 0, summary.begin});
      fill(item, {-1, summary.end, groups.rows - summary.end});
    }
    for (int32_t index = 0; from && index < summary.occupied; ++index) fill(item, groups.spans[index]);
  }

  // A group of -1 gets zeros.
  TURNOUT_HOST_DEVICE void fill(int64_t item, const GroupSpan& span) const {
    using Piece = quant::Words<16>;
    const auto piece_of = [](const Matrix& matrix, int64_t row, int64_t piece) {
      return static_cast<Piece*>(matrix.row_range(row, 1).data) + piece;
    };
    const int64_t first = span.begin * pieces();
    const int64_t end = first + span.rows * pieces();
    for (int64_t index = first + ((item - first) & (kItems - 1)); index < end; index += kItems) {
      const int64_t row = index / pieces();
      const int64_t piece = index - row * pieces();
      Piece value{};
      if (span.group >= 0) {
        const int32_t source = slots.order != nullptr ? slots.token(row) : span.group;
        value = quant::load_aligned<Piece>(piece_of(from, source, piece));
      }
      quant::store_aligned(piece_of(out, row, piece), value);
    }
  }
};

}  // namespace turnout::gemm::cublaslt
