// The group table: device-side sizes, clamped and turned into row ranges once, for all the products of a
// call.
#pragma once

#include <cstdint>

#include "core/call.h"
#include "core/matrix.h"

namespace turnout::gemm {

inline constexpr int kMaxGroups = 8192;

struct GroupSpan {
  int32_t group;  // local index
  int32_t begin;  // first row
  int32_t rows;
};

struct GroupSummary {
  int32_t begin;  // the local groups cover rows [begin, end)
  int32_t end;
  int32_t occupied;       // groups with at least one row
  uint32_t tile_counter;  // a persistent kernel's next item of work; zero between kernels

  // The rows outside the groups, in a buffer of `rows`: their number, and the i-th.
  TURNOUT_HOST_DEVICE int64_t other_rows(int64_t rows) const { return rows - (end - begin); }
  TURNOUT_HOST_DEVICE int64_t other_row(int64_t i) const { return i < begin ? i : i + (end - begin); }
};

// In the memory of the device that runs the products.
struct GroupTable {
  GroupSummary* summary = nullptr;
  GroupSpan* spans =
      nullptr;  // by falling size, then by index: long work starts first and empty groups are last
  int32_t count = 0;
  int32_t rows = 0;  // of the whole buffer, covered or not
  // Optional, by local index: what a product has stored for its `next`.
  uint32_t* progress = nullptr;
  // Among which the rows are spread, if that is more than the local ones. It only guides choices of speed.
  int64_t all_groups = 0;

  int64_t likely_rows() const {
    return all_groups > count ? ceil_div(int64_t{rows} * count, all_groups) : rows;
  }

  TURNOUT_HOST_DEVICE void enter(int32_t place, const GroupSpan& span) const {
    spans[place] = span;
    if (progress != nullptr) progress[span.group] = 0;
  }

  static GroupTable carve(Call& call, int64_t count, int64_t rows) {
    return {call.scratch<GroupSummary>(1), call.scratch<GroupSpan>(count), static_cast<int32_t>(count),
            static_cast<int32_t>(rows), call.scratch<uint32_t>(count)};
  }
};

// The size of global group `index`, made safe.
TURNOUT_HOST_DEVICE int64_t clamped_size(const Matrix& sizes, int64_t index, int32_t rows) {
  return index >= 0 && index < sizes.rows ? clamp<int64_t>(sizes.load_index(index), 0, rows) : 0;
}

// `sizes` covers all groups, and the table's start at `offset`.
void fill_group_table(const Queue& queue, const Matrix& sizes, const DeviceScalar& offset,
                      const GroupTable& table);
void fill_group_table_gpu(void* stream, const Matrix& sizes, const DeviceScalar& offset,
                          const GroupTable& table);

}  // namespace turnout::gemm
