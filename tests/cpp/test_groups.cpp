// The group table, and the ways in which backends divide the groups' work.
#include <gtest/gtest.h>

#include <array>
#include <set>
#include <utility>
#include <vector>

#include "gemm/cpu/blocks.h"
#include "gemm/groups.h"
#include "gemm/sm80/schedule.h"
#include "gemm/sm80/tiling.h"

namespace turnout::gemm {
namespace {

using Triple = std::array<int32_t, 3>;

// The summary as {begin, end, occupied}, then each span as {group, begin, rows}.
std::vector<Triple> table_of(std::vector<int64_t> sizes, int64_t offset, int32_t count, int32_t rows) {
  GroupSummary summary{.tile_counter = 7};
  std::vector<GroupSpan> spans(count);
  fill_group_table({}, Matrix::packed(sizes.data(), DType::kInt64, std::ssize(sizes), 1), {offset},
                   {&summary, spans.data(), count, rows});
  EXPECT_EQ(summary.tile_counter, 0);
  std::vector<Triple> result{{summary.begin, summary.end, summary.occupied}};
  for (const GroupSpan& span : spans) result.push_back({span.group, span.begin, span.rows});
  return result;
}

TEST(GroupTable, ListsLocalGroupsByFallingSize) {
  EXPECT_EQ(table_of({4, 2, 0, 5, 2, 9}, 1, 4, 30),
            (std::vector<Triple>{{4, 13, 3}, {2, 6, 5}, {0, 4, 2}, {3, 11, 2}, {1, 6, 0}}));
}

TEST(GroupTable, ClampsBadSizesAndOffsets) {
  EXPECT_EQ(table_of({-3, 6, INT64_MAX, 1}, 0, 4, 10),
            (std::vector<Triple>{{0, 10, 2}, {1, 0, 6}, {2, 6, 4}, {0, 0, 0}, {3, 10, 0}}));
  EXPECT_EQ(table_of({3, 4}, -1, 2, 10), (std::vector<Triple>{{0, 3, 1}, {1, 0, 3}, {0, 0, 0}}));
  EXPECT_EQ(table_of({3, 4}, INT64_MAX, 1, 10), (std::vector<Triple>{{7, 7, 0}, {0, 7, 0}}));
}

TEST(PortableSchedule, TeamsTakeEachTileOnce) {
  constexpr int kCols = 3;
  constexpr int kTeams = 7;
  const std::vector<GroupSpan> spans{{2, 0, 37},  {4, 37, 35}, {5, 72, 17},
                                     {0, 89, 16}, {3, 105, 1}, {1, 106, 0}};
  const auto tiles_of = [](GroupSpan span) { return span.rows * kCols; };
  std::set<std::pair<int, int>> seen;
  for (int team = 0; team < kTeams; ++team) {
    sm80::WorkCursor cursor(spans.data(), 6);
    for (int item = team; cursor.seek(item, tiles_of); item += kTeams) {
      const GroupSpan span = cursor.span();
      const auto [row, col] = sm80::tile_at(cursor.place(item, tiles_of(span)), span.rows, kCols);
      ASSERT_TRUE(row >= 0 && row < span.rows && col >= 0 && col < kCols);
      ASSERT_TRUE(seen.emplace(span.begin + row, col).second);
    }
  }
  EXPECT_EQ(seen.size(), 106 * kCols);
}

TEST(PortableSchedule, DivisorIsExactAroundItsMultiples) {
  for (const int32_t divisor : {1, 2, 3, 6, 7, 8, 10, 33, 641, 65537, (1 << 30) + 1, INT32_MAX}) {
    const uint32_t last = INT32_MAX / divisor * divisor;
    for (const uint32_t value : {0U, divisor - 1U, divisor + 0U, last - 1, last, uint32_t{INT32_MAX}})
      ASSERT_EQ(sm80::Divisor(divisor).divide(value), value / divisor) << value << " / " << divisor;
  }
}

TEST(PortableSchedule, NarrowTilesTakeDecodingAndSmallProducts) {
  EXPECT_FALSE(sm80::takes_narrow_tiles(128, 1024, 1536, 108));
  EXPECT_TRUE(sm80::takes_narrow_tiles(128, 4, 1536, 108));
  EXPECT_TRUE(sm80::takes_narrow_tiles(128, 1024, 64, 108));
  EXPECT_TRUE(sm80::takes_narrow_tiles(1, 1024, 1024, 108));
  EXPECT_FALSE(sm80::takes_narrow_tiles(1, 1024, 1024, 4));
}

TEST(CpuSchedule, SplitCoversARangeWithinTheLimit) {
  for (int64_t size = 0; size < 1200; ++size) {
    int64_t next = 5;
    for (const Range part : cpu::split({5, size}, 256, 128)) {
      ASSERT_EQ(part.begin, next);
      ASSERT_TRUE(part.size > 0 && part.size <= 256 && (part.begin - 5) % 128 == 0);
      next = part.end();
    }
    ASSERT_EQ(next, 5 + size);
  }
}

}  // namespace
}  // namespace turnout::gemm
