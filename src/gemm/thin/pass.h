// How the kernel of the thin products cuts up its work. A block takes a *part* of one group's rows, a *slice*
// of their columns and kRankStep of the rank. It leaves float32 partial sums, which steps.h adds in order.
#pragma once

#include <cstdint>

#include "gemm/problem.h"

namespace turnout::gemm::thin {

inline constexpr int kSliceColumns = 512;  // that a block reads
inline constexpr int kMostPartRows = 640;

// A group's parts have consecutive indices. Some indices between two groups' belong to neither.
struct PartRange {
  int32_t first;
  int32_t count;
};

struct Pass {
  GroupTable groups;
  RowSlots slots;
  Matrix wide;
  bool is_aligned;  // its rows are, and lie less than 2^32 bytes apart
  bool gathered;
  bool activates;
  Activation activation;
  MatrixStack factor;
  Matrix thin;
  Matrix copy;
  int32_t width;
  int32_t rank;
  int32_t part_rows;  // at most

  float* row_sums = nullptr;       // [slices, rows, rank], if there is a factor
  MatrixStack part_sums;           // [parts, rank, width], if there are thin rows
  PartRange* of_groups = nullptr;  // beside those, by local index

  TURNOUT_HOST_DEVICE int32_t slice_width() const { return activates ? kSliceColumns / 2 : kSliceColumns; }
  TURNOUT_HOST_DEVICE int32_t slices() const { return ceil_div(width, slice_width()); }
  TURNOUT_HOST_DEVICE int32_t parts() const { return groups.rows / part_rows + groups.count; }
  TURNOUT_HOST_DEVICE PartRange parts_of(const GroupSpan& span) const {
    return {span.begin / part_rows + span.group, ceil_div(span.rows, part_rows)};
  }
};

// For 16-bit rows whose width is a multiple of 8.
void run_on_gpu(void* stream, const Pass& pass);

}  // namespace turnout::gemm::thin
