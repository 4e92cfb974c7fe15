#include <gtest/gtest.h>

#include <set>
#include <utility>

#include "gemm/sm90/tiling.h"

namespace turnout::gemm::sm90 {
namespace {

void expect_each_tile_once(const GroupItems& items) {
  std::set<std::pair<int, int>> seen;
  for (int item = 0; item < items.count(); ++item) {
    for (int rank = 0; rank < items.cluster; ++rank) {
      const TilePlace place = items.place(item, rank);
      if (place.idle) continue;
      ASSERT_TRUE(place.m >= 0 && place.m < items.tiles_m && place.n >= 0 && place.n < items.tiles_n);
      ASSERT_TRUE(seen.emplace(place.m, place.n).second);
    }
  }
  EXPECT_EQ(seen.size(), items.tiles_m * items.tiles_n);
  EXPECT_EQ(items.count(), ceil_div(items.tiles_m * items.tiles_n, items.cluster));
}

void expect_partners_agree(const GroupItems& items) {
  for (int item = 0; item < items.count(); ++item) {
    const TilePlace first = items.place(item, 0);
    const TilePlace second = items.place(item, 1);
    ASSERT_EQ(first.shared, second.shared);
    ASSERT_FALSE(first.idle);
    ASSERT_EQ(second.idle, first.shared == Shared::kNeither);
    ASSERT_EQ(first.m == second.m, first.shared != Shared::kB);
    ASSERT_EQ(first.n == second.n, first.shared == Shared::kB);
  }
}

TEST(HopperTiling, ItemsCoverEachTileOnceAndShareWhatTheyClaim) {
  for (int tiles_m = 0; tiles_m < 70; ++tiles_m) {
    for (int tiles_n = 1; tiles_n < 14; ++tiles_n) {
      SCOPED_TRACE(testing::Message() << tiles_m << " x " << tiles_n);
      expect_each_tile_once({tiles_m, tiles_n, 1});
      expect_each_tile_once({tiles_m, tiles_n, 2});
      expect_partners_agree({tiles_m, tiles_n, 2});
    }
  }
}

TEST(HopperTiling, BlocksThatRunTogetherShareOperands) {
  const GroupItems items{.tiles_m = 129, .tiles_n = 112, .cluster = 2};
  for (int wave = 0; wave + 66 <= items.count(); wave += 66) {
    std::set<int> rows;
    std::set<int> columns;
    for (int tile = 0; tile < 132; ++tile) {
      rows.insert(items.place(wave + tile / 2, tile % 2).m);
      columns.insert(items.place(wave + tile / 2, tile % 2).n);
    }
    ASSERT_LE(rows.size() + columns.size(), 43);
  }
}

TEST(HopperTiling, TrainingGetsWideTilesInPairsOnEverySm) {
  for (const bool wgrad : {false, true}) {
    const Tiling tiling =
        choose_tiling({.groups = 64, .rows = 100000, .fixed = 1024, .n = 1024, .wgrad = wgrad}, 132);
    EXPECT_EQ(tiling.tile_n, kWideTileN);
    EXPECT_EQ(tiling.cluster, 2);
    EXPECT_EQ(tiling.blocks, 132);
  }
}

TEST(HopperTiling, DecodingAndSmallProductsGetNarrowTiles) {
  EXPECT_EQ(choose_tiling({.groups = 128, .rows = 512, .fixed = 2048, .n = 1536}, 132).tile_n, kNarrowTileN);
  EXPECT_EQ(choose_tiling({.groups = 2, .rows = 1024, .fixed = 2048, .n = 512}, 132).tile_n, kNarrowTileN);
}

TEST(HopperTiling, ChainedProductsAreNarrowAndStayWithinTheSmLimit) {
  for (int sms = 1; sms <= 132; ++sms) {
    const Tiling each =
        choose_tiling({.groups = 64, .rows = int64_t{64} * (kTileM / 2), .fixed = 1024, .n = 1024}, sms);
    ASSERT_EQ(each.tile_n, kNarrowTileN);
    const Tiling both = chained_tiling(each, each, sms);
    EXPECT_EQ(both.blocks, sms);
    EXPECT_EQ(both.stages, each.stages);
  }
}

TEST(HopperTiling, BlocksStayWithinTheSmLimit) {
  for (int sms = 1; sms <= 132; ++sms) {
    const Tiling tiling = choose_tiling({.groups = 64, .rows = 100000, .fixed = 1024, .n = 1024}, sms);
    EXPECT_LE(tiling.blocks, sms);
    EXPECT_GE(tiling.blocks, max_of(sms - 1, 1));
    EXPECT_EQ(tiling.blocks % tiling.cluster, 0);
  }
}

}  // namespace
}  // namespace turnout::gemm::sm90
