#include <gtest/gtest.h>

#include <random>
#include <tuple>
#include <vector>

#include "experts/few_slots.h"

namespace turnout::experts {
namespace {

struct Sorted {
  std::vector<int32_t> order;
  std::vector<int32_t> position;
  std::vector<int32_t> sizes;
  std::vector<gemm::GroupSpan> spans;
  std::vector<uint32_t> progress;
  gemm::GroupSummary summary{};

  FewSlots describe(std::vector<int32_t>& ids, int32_t experts) {
    const auto slots = static_cast<int32_t>(ids.size());
    order.resize(slots);
    position.resize(slots);
    sizes.resize(experts);
    spans.assign(experts, {-1, -1, -1});
    progress.assign(experts, 1);
    const Matrix table = Matrix::packed(ids.data(), DType::kInt32, slots, 1);
    return {{table, experts, {2}, order.data(), position.data(), sizes.data()},
            {&summary, spans.data(), experts, slots, progress.data()}};
  }

  auto flattened() const {
    std::vector<int32_t> table{summary.begin, summary.end, summary.occupied};
    for (const gemm::GroupSpan& span : spans) table.insert(table.end(), {span.group, span.begin, span.rows});
    return std::tuple(order, position, table);
  }
};

TEST(FewSlots, GivesThePlanAndTheTableOfTheGeneralSort) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): repeatable
  for (int slots = 1; slots <= FewSlots::kMaxSlots; ++slots) {
    for (const int32_t experts : {1, 5, 40, FewSlots::kMaxExperts}) {
      std::vector<int32_t> ids(slots);
      for (int32_t& id : ids) id = static_cast<int32_t>(random() % (experts + 4));
      Sorted got;
      sort_on_cpu(got.describe(ids, experts));
      Sorted want;
      const FewSlots general = want.describe(ids, experts);
      dispatch::run({}, general.plan);
      gemm::fill_group_table({}, Matrix::packed(want.sizes.data(), DType::kInt32, experts, 1), {},
                             general.groups);
      ASSERT_EQ(got.flattened(), want.flattened()) << slots << " slots, " << experts << " experts";
      ASSERT_EQ(got.progress, std::vector<uint32_t>(experts));
    }
  }
}

}  // namespace
}  // namespace turnout::experts
