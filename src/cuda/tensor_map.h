// Descriptors for the tensor memory accelerator. They cut 16-bit matrices into boxes of 64 columns, which lie
// in shared memory with the 128-byte swizzle. What lies outside the matrix reads as zero.
#pragma once

#include <array>
#include <cstdint>

#include "core/matrix.h"

namespace turnout::cuda {

inline constexpr int kBoxSide = 64;
inline constexpr int kBoxBytes = kBoxSide * kBoxSide * 2;

struct alignas(64) TensorMap {
  std::array<uint64_t, 16> opaque;
};

// Whether the rows are contiguous, aligned and distinct, as a tensor map needs.
bool is_mappable(const Matrix& matrix);
bool is_mappable(const MatrixStack& stack);

// Whether each row of a box is one line of L2. If not, a line that L2 evicted first would be fetched again
// for the next box.
bool has_whole_lines(const MatrixStack& stack);

// Coordinates are (column, row, index in the stack). Narrower boxes lie in shared memory without a swizzle.
TensorMap map_stack(const MatrixStack& stack, int box_rows = kBoxSide, int box_columns = kBoxSide);

inline constexpr int32_t kRaggedExtent = 1 << 30;
// Coordinates are 32-bit, and a box may start a tile past the last row.
inline constexpr int64_t kMaxMapLength = kRaggedExtent - 1024;

// A map that can be cut off at any row, so that the rows after a group read as zero. With B = kRaggedExtent,
// row r cut off at `end` has the coordinates (column, B - end + r, end, B). The two middle axes both step by
// a row, and r >= end overruns the first of them. The last axis takes the surplus B rows off again, modulo
// 2^64. Moving the base address back instead would fault: a box that lies outside the map still needs a
// mapped base.
TensorMap map_ragged_rows(const Matrix& matrix, int box_rows = kBoxSide);

}  // namespace turnout::cuda
