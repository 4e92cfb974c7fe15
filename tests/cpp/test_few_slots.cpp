#if TURNOUT_WITH_CUDA
#include <gtest/gtest.h>

#include <random>
#include <utility>
#include <vector>

#include "cuda/runtime.h"
#include "experts/few_slots.h"

namespace turnout::experts {
namespace {

// The ids and all results lie in one array of words, and the group sizes last.
FewSlots describe(int32_t* words, int32_t slots, int32_t experts) {
  const auto take = [&](int64_t count) { return std::exchange(words, words + count); };
  const Matrix ids = Matrix::packed(take(slots), DType::kInt32, slots, 1);
  const gemm::GroupTable groups{reinterpret_cast<gemm::GroupSummary*>(take(4)),
                                reinterpret_cast<gemm::GroupSpan*>(take(3L * experts)), experts, slots,
                                reinterpret_cast<uint32_t*>(take(experts))};
  return {{ids, experts, {2}, take(slots), take(slots), take(experts)}, groups};
}

TEST(FewSlots, GivesThePlanAndTheTableOfTheGeneralSort) {
  if (cuda::visible_devices().empty()) GTEST_SKIP() << "no GPU";
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): repeatable
  for (const int32_t slots :
       {0, 1, 7, 16, 17, 32, 33, 64, 127, 128, 129, 300, 512, 513, 1023, FewSlots::kMost}) {
    for (const int32_t experts : {1, 5, 32, 33, 128, 129, 511, 512, 1023, FewSlots::kMost}) {
      // The experts' ids start at 2. So all slots are dropped, or all go to the last expert, or they spread.
      for (const auto& [first, count] : {std::pair(0, 1), {experts + 1, 1}, {1, 4}, {0, experts + 4}}) {
        const size_t compared = 3 * slots + 4 + 4 * experts;
        std::vector<int32_t> want(compared + experts, -7);
        for (int slot = 0; slot < slots; ++slot) want[slot] = first + static_cast<int32_t>(random() % count);
        std::vector<int32_t> got(compared);
        const auto memory = cuda::allocate(4 * want.size(), nullptr);
        cuda::copy_to_device(memory.get(), want.data(), 4 * want.size(), nullptr);
        sort_on_gpu(nullptr, describe(static_cast<int32_t*>(memory.get()), slots, experts));
        gpu::copy_to_host(got.data(), memory.get(), 4 * compared, nullptr);

        const FewSlots general = describe(want.data(), slots, experts);
        dispatch::run({}, general.plan);
        gemm::fill_group_table({}, Matrix::packed(general.plan.group_sizes, DType::kInt32, experts, 1), {},
                               general.groups);
        want.resize(compared);
        ASSERT_EQ(got, want) << slots << " slots, " << experts << " experts";
      }
    }
  }
}

}  // namespace
}  // namespace turnout::experts
#endif
