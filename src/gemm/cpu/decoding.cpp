#include "gemm/cpu/decoding.h"

#include <algorithm>

#include "core/narrow_floats.h"

namespace turnout::gemm::cpu {
namespace {

template <typename Fp8>
TURNOUT_CPU_CLONES void decode_codes(const uint8_t* codes, int64_t stride, int64_t count, float* to) {
  if (stride == 1) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = decode_fp8<Fp8>(codes[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = decode_fp8<Fp8>(codes[i * stride]);
  }
}

void load_values(const Matrix& from, int64_t row, Range cols, float* to) {
  if (size_of(from.dtype) > 1) return load_row(from, row, cols, to);
  (from.dtype == DType::kFloat8E4M3
       ? decode_codes<E4M3>
       : decode_codes<E5M2>)(from.at<uint8_t>(row, cols.begin), from.col_stride, cols.size, to);
}

// One scale for each column.
void spread_scales(const ScaledMatrix& source, int32_t row, Range cols, float* to) {
  const auto end = static_cast<int32_t>(cols.end());
  for (auto col = static_cast<int32_t>(cols.begin); col < end;) {
    const int32_t count = source.columns_alike(col, end - col);
    to = std::fill_n(to, count, source.scale(row, col));
    col += count;
  }
}

}  // namespace

Matrix decode_rows(const ScaledMatrix& source, Range rows, Range cols, Buffer& buffer) {
  thread_local Buffer scale_buffer;
  auto* scales = scale_buffer.matrix(1, cols.size).at<float>(0);
  const Matrix floats = buffer.matrix(rows.size, cols.size);
  for (int64_t i = 0; i < rows.size; ++i) {
    const auto row = static_cast<int32_t>(rows.begin + i);
    load_values(source.values, row, cols, floats.at<float>(i));
    if (!source.scales) continue;
    if (i == 0 || row % source.row_run == 0) spread_scales(source, row, cols, scales);
    scale_row(scales, cols.size, floats.at<float>(i));
  }
  return floats;
}

Matrix decode(const ScaledMatrix& source, Range rows, Range cols, Buffer& buffer) {
  if (source.values.row_stride >= source.values.col_stride) return decode_rows(source, rows, cols, buffer);
  return decode_rows(source.transposed(), cols, rows, buffer).transposed();
}

}  // namespace turnout::gemm::cpu
