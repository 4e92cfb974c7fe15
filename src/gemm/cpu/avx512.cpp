// A block of b is packed into panels that stay in the second-level cache. Six rows of a at a time, read in
// place, then pass over all the panels, with 6 x 64 accumulators in registers.
#include "gemm/cpu/avx512.h"

#ifdef __x86_64__
#include <immintrin.h>

#include "gemm/cpu/blocks.h"

#define TURNOUT_AVX512 __attribute__((target("avx512f")))

namespace turnout::gemm::cpu {
namespace {

constexpr int64_t kLanes = 16;
constexpr int kRows = 6;
constexpr int kVectors = 4;
constexpr int64_t kPanelCols = kVectors * kLanes;
constexpr int64_t kBlockDepth = 512;
constexpr int64_t kBlockCols = 256;
constexpr int64_t kPrefetchDepth = 8;

__mmask16 first_lanes(int64_t count) {
  return static_cast<__mmask16>((1U << clamp<int64_t>(count, 0, kLanes)) - 1);
}

// Four perfect shuffles transpose 16 x 16.
TURNOUT_AVX512 inline void transpose(__m512 (&square)[kLanes]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(kLanes / 2));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m512 next[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      next[i] = _mm512_permutex2var_ps(square[i / 2], i % 2 == 0 ? low : high, square[i / 2 + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Copies `from`, in either order, into rows `stride` apart. Both lengths are padded with zeros to whole
// vectors.
TURNOUT_AVX512 void pack(const Matrix from, float* to, int64_t stride) {
  const bool transposes = from.col_stride != 1;
  const Matrix lines = transposes ? from.transposed() : from;
  for (int64_t line = 0; line < lines.rows; line += kLanes) {
    for (int64_t along = 0; along < lines.cols; along += kLanes) {
      __m512 square[kLanes];
      const float* source = lines.at<float>(line, along);
      const __mmask16 mask = first_lanes(lines.cols - along);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i, source += lines.row_stride) {
        square[i] = _mm512_maskz_loadu_ps(line + i < lines.rows ? mask : 0, source);
        __builtin_prefetch(source + kLanes * lines.row_stride, 0, 2);
      }
      if (transposes) transpose(square);
      float* target = transposes ? to + along * stride + line : to + line * stride + along;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) _mm512_store_ps(target + i * stride, square[i]);
    }
  }
}

// Rows from `row` on of c, in the columns of panel `index`, which lies at `panel`.
TURNOUT_AVX512 void multiply_panel(const Matrix& a, const float* panel, const Matrix& c, int64_t row,
                                   int64_t index, bool accumulate) {
  const float* rows[kRows];
  for (int i = 0; i < kRows; ++i) rows[i] = a.at<float>(min_of(row + i, a.rows - 1));
  const int64_t col = index * kPanelCols;
  // The loop fetches this tile of c, and over three panels the next rows of a, a few lines at a time.
  const float* next_a = a.at<float>(row + kRows + index % 3 * 2);
  const float* own_c = c.at<float>(row, col);
  __m512 accumulators[kRows][kVectors] = {};
  for (int64_t k = 0; k < a.cols;) {
    const int64_t c_line = 2 * (k / kLanes) % (kRows * kVectors);
    for (int i = 0; i < 2; ++i) {
      __builtin_prefetch(next_a + i * a.row_stride + k, 0, 2);
      __builtin_prefetch(own_c + c_line / kVectors * c.row_stride + (c_line % kVectors + i) * kLanes, 0, 2);
    }
    for (const int64_t end = min_of(k + kLanes, a.cols); k < end; ++k, panel += kPanelCols) {
      __m512 b[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        b[v] = _mm512_load_ps(panel + v * kLanes);
        __builtin_prefetch(panel + kPrefetchDepth * kPanelCols + v * kLanes);
      }
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        const __m512 factor = _mm512_set1_ps(rows[i][k]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          accumulators[i][v] = _mm512_fmadd_ps(factor, b[v], accumulators[i][v]);
      }
    }
  }
  const int64_t row_count = c.rows - row;
  const int64_t stride = c.row_stride;
  const int64_t col_count = c.cols - col;
  auto* first = c.at<float>(row, col);
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    const __mmask16 mask = first_lanes(col_count - v * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      float* target = first + i * stride + v * kLanes;
      const __mmask16 own = i < row_count ? mask : 0;
      const __m512 old = accumulate ? _mm512_maskz_loadu_ps(own, target) : _mm512_setzero_ps();
      _mm512_mask_storeu_ps(target, own, _mm512_add_ps(old, accumulators[i][v]));
    }
  }
}

// `a` has contiguous rows, and `b` is at most a block.
void multiply_block(const Matrix& a, const Matrix& b, const Matrix& c, bool accumulate) {
  thread_local Buffer buffer;
  const int64_t count = ceil_div(b.cols, kPanelCols);
  const Matrix panels = buffer.matrix(count, round_up(b.rows, kLanes) * kPanelCols);
  // Columns past the end are multiplied too, and leftover subnormal numbers there would be slow.
  if (b.cols % kPanelCols != 0) fill_zero(block(panels, {count - 1, 1}, {0, panels.cols}));
  // In the order of b's memory.
  const int64_t band = b.col_stride == 1 ? kLanes : b.rows;
  for (int64_t k = 0; k < b.rows; k += band) {
    for (int64_t i = 0; i < count; ++i) {
      const Range cols{i * kPanelCols, min_of(kPanelCols, b.cols - i * kPanelCols)};
      pack(block(b, {k, min_of(band, b.rows - k)}, cols), panels.at<float>(i, k * kPanelCols), kPanelCols);
    }
  }
  for (int64_t row = 0; row < c.rows; row += kRows) {
    for (int64_t i = 0; i < count; ++i) multiply_panel(a, panels.at<float>(i), c, row, i, accumulate);
  }
}

Matrix with_contiguous_rows(const Matrix& a) {
  thread_local Buffer buffer;
  if (a.col_stride == 1) return a;
  const Matrix copy = buffer.matrix(round_up(a.rows, kLanes), a.cols);
  pack(a, copy.at<float>(0), copy.row_stride);
  return block(copy, {0, a.rows}, {0, a.cols});
}

}  // namespace

bool avx512_multiply(const Matrix& a, const Matrix& b, const Matrix& c, bool accumulate) {
  if (!__builtin_cpu_supports("avx512f")) return false;
  for (const Range depth : split({0, a.cols}, kBlockDepth, kLanes)) {
    const Matrix rows = with_contiguous_rows(a.columns(depth.begin, depth.size));
    for (const Range cols : split({0, c.cols}, kBlockCols, kPanelCols)) {
      multiply_block(rows, block(b, depth, cols), c.columns(cols.begin, cols.size),
                     accumulate || depth.begin > 0);
    }
  }
  return true;
}

}  // namespace turnout::gemm::cpu

#else

bool turnout::gemm::cpu::avx512_multiply(const Matrix& /*a*/, const Matrix& /*b*/, const Matrix& /*c*/,
                                         bool /*accumulate*/) {
  return false;
}

#endif
