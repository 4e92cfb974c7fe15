// A run of rows or columns, and the part of a matrix that two of them give.
#pragma once

#include <cstdint>

#include "core/matrix.h"

namespace turnout::gemm {

struct Range {
  int64_t begin = 0;
  int64_t size = 0;

  int64_t end() const { return begin + size; }
};

inline Matrix block(const Matrix& matrix, Range rows, Range cols) {
  return matrix.columns(cols.begin, cols.size).transposed().columns(rows.begin, rows.size).transposed();
}

}  // namespace turnout::gemm
