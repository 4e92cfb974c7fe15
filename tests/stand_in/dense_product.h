// One dense product as cuBLASLt's documentation describes it: its rules, and each element of its result. The
// stand-in library loops over these on the GPU, and the C++ tests do so on the CPU.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/matrix.h"
#include "core/narrow_floats.h"

namespace turnout::stand_in {

// Column-major, as stored.
struct Dense {
  DType dtype;
  void* data;
  int64_t rows;
  int64_t cols;
  int64_t ld;
  const uint8_t* scales = nullptr;

  TURNOUT_HOST_DEVICE Matrix matrix() const { return {data, rows, cols, 1, ld, dtype}; }

  // Of op(A) by row, or of op(B) by column. A scale covers 32 terms of one line, in tiles of 128 lines by 4.
  TURNOUT_HOST_DEVICE float term(int64_t line, int64_t k, bool lines_are_columns) const {
    const Matrix lines = lines_are_columns ? matrix().transposed() : matrix();
    if (size_of(dtype) > 1) return lines.load_float(line, k);
    const uint8_t code = *lines.at<uint8_t>(line, k);
    const float value = dtype == DType::kFloat8E4M3 ? decode_fp8<E4M3>(code) : decode_fp8<E5M2>(code);
    const int64_t tile = line / 128 * ceil_div<int64_t>(lines.cols, 128) + k / 128;
    const uint8_t scale = scales[tile * 512 + line % 32 * 16 + line % 128 / 32 * 4 + k / 32 % 4];
    return scale == 255 ? NAN : ldexpf(value, scale - 127);
  }

  TURNOUT_HOST_DEVICE const char* broken_rule() const {
    const auto is_aligned = [](const void* pointer) {
      return reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
    };
    if (rows < 0 || cols < 0) return "a size is negative";
    if (ld != 0 && ld < rows) return "a leading dimension is less than the rows";
    if (!is_aligned(data) || !is_aligned(scales)) return "a matrix or its scales are not 16-byte aligned";
    if (ld * size_of(dtype) % 16 != 0) return "a leading dimension is not a multiple of 16 bytes";
    if (size_of(dtype) == 1 && rows % 16 != 0) return "an FP8 matrix's columns are not multiples of 16 bytes";
    return (size_of(dtype) == 1) != (scales != nullptr) ? "FP8 and block scales go together" : nullptr;
  }
};

struct DenseProduct {
  Dense a;
  Dense b;
  Dense c;
  Dense d;
  bool transpose_a;
  bool transpose_b;
  float alpha;
  float beta;

  TURNOUT_HOST_DEVICE int64_t depth() const { return transpose_a ? a.rows : a.cols; }

  TURNOUT_HOST_DEVICE const char* broken_rule() const {
    const Dense matrices[] = {a, b, c, d};
    for (const Dense& matrix : matrices) {
      if (const char* rule = matrix.broken_rule()) return rule;
    }
    if (a.ld == 0 || b.ld == 0 || d.ld == 0) return "only C may have a leading dimension of 0";
    if ((transpose_a ? a.cols : a.rows) != d.rows || (transpose_b ? b.rows : b.cols) != d.cols ||
        (transpose_b ? b.cols : b.rows) != depth() || c.rows != d.rows || c.cols != d.cols)
      return "the shapes do not agree";
    if (size_of(d.dtype) == 1 || c.dtype != d.dtype) return "C and D must have one wide type";
    if (size_of(a.dtype) == 1 && size_of(b.dtype) == 1)
      return a.dtype == DType::kFloat8E5M2 && b.dtype == a.dtype ? "A and B are both E5M2" : nullptr;
    const bool has_types = a.dtype == b.dtype && (d.dtype == a.dtype || d.dtype == DType::kFloat32);
    return has_types ? nullptr : "there is no kernel for these types";
  }

  TURNOUT_HOST_DEVICE void compute(int64_t element) const {
    const int64_t row = element % d.rows;
    const int64_t col = element / d.rows;
    float sum = 0;
    for (int64_t k = 0; k < depth(); ++k) sum += a.term(row, k, transpose_a) * b.term(col, k, !transpose_b);
    finish(row, col, sum);
  }

  TURNOUT_HOST_DEVICE void finish(int64_t row, int64_t col, float sum) const {
    d.matrix().store_float(row, col, alpha * sum + (beta != 0 ? beta * c.matrix().load_float(row, col) : 0));
  }
};

}  // namespace turnout::stand_in
