// Products with so few rows that reading the weight is all they cost.
#pragma once

#include "core/matrix.h"

namespace turnout::gemm::cpu {

// Up to here, streaming a weight takes less time than packing it.
inline constexpr int64_t kMaxStreamedRows = 16;

// Whether one of a weight's axes is contiguous.
inline bool can_stream(const Matrix& w) { return w.row_stride == 1 || w.col_stride == 1; }

// c += a w, reading w once and in place. `a` and `c` have contiguous float32 rows. The bits
// of a row of c do not depend on the other rows.
void stream_multiply(const Matrix& a, const Matrix& w, const Matrix& c);

}  // namespace turnout::gemm::cpu
