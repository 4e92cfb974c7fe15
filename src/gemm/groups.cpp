#include "gemm/groups.h"

#include <algorithm>
#include <functional>
#include <span>

namespace turnout::gemm {
namespace {

void fill_on_cpu(const Matrix& sizes, int64_t offset, const GroupTable& table) {
  int32_t next_row = 0;
  const auto take_rows = [&](int64_t index) {
    const int64_t rows = std::min<int64_t>(clamped_size(sizes, index, table.rows), table.rows - next_row);
    next_row += static_cast<int32_t>(rows);
    return static_cast<int32_t>(rows);
  };
  for (int64_t index = 0; index < std::min(offset, sizes.rows); ++index) take_rows(index);

  GroupSummary summary{.begin = next_row, .end = 0, .occupied = 0, .tile_counter = 0};
  for (int32_t group = 0; group < table.count; ++group) {
    const int32_t begin = next_row;
    table.enter(group, {group, begin, take_rows(offset + group)});
    summary.occupied += next_row > begin ? 1 : 0;
  }
  summary.end = next_row;
  *table.summary = summary;
  std::ranges::stable_sort(std::span(table.spans, table.count), std::greater(), &GroupSpan::rows);
}

}  // namespace

void fill_group_table(const Queue& queue, const Matrix& sizes, const DeviceScalar& offset,
                      const GroupTable& table) {
  queue.run([&] { fill_on_cpu(sizes, offset.load(), table); },
            [&] { fill_group_table_gpu(queue.stream, sizes, offset, table); });
}

}  // namespace turnout::gemm
