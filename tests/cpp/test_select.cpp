// Which backend each card gets for each kind of product. No GPU is needed: nothing is read or launched.
#include <gtest/gtest.h>

#include <map>
#include <string>

#include "cuda/tensor_map.h"
#include "gemm/choices.h"
#include "gemm/cublaslt/verdict.h"
#include "gemm/select.h"
#include "turnout/cards.h"

namespace turnout::gemm {
namespace {

constexpr int kExperts = 8;
constexpr int kWidth = 256;
constexpr Queue kGpu{.on_gpu = true};

alignas(256) uint32_t never_read[1];

MatrixStack stack(DType dtype, int64_t count, int64_t rows, int64_t cols) {
  return {Matrix::packed(never_read, dtype, rows, cols), count, rows * cols};
}

Problem fprop(int mean_rows, DType dtype = DType::kBFloat16, int in = kWidth, int out = kWidth) {
  const int rows = mean_rows * kExperts;
  return {.groups = {.count = kExperts, .rows = rows, .progress = never_read},
          .a = {.data = stack(dtype, 1, rows, in), .gathered = true},
          .b = {stack(dtype, kExperts, in, out)},
          .out = {stack(dtype, 1, rows, out)}};
}

const quant::QuantizedTensor kMxFp4{.format = {quant::Family::kMxFp4},
                                    .parts = kExperts,
                                    .rows = kWidth,
                                    .cols = kWidth,
                                    .row = {.present = true,
                                            .codes = stack(DType::kUInt8, kExperts, kWidth, kWidth / 2),
                                            .scales = stack(DType::kUInt8, kExperts, kWidth, kWidth / 32)}};

Problem packed(int mean_rows) {
  Problem product = fprop(mean_rows);
  product.b.quantized = &kMxFp4;
  product.b.transposed = true;
  return product;
}

std::string choice(const Problem& product, const Card& card) {
  const Backend* backend = select(product, card);
  return backend != nullptr ? backend->name : "fallback";
}

TEST(Select, TheCpuTakesPlainProductsAndPackedWeightsWithFewRows) {
  EXPECT_EQ(choice(fprop(100), {}), "cpu");
  EXPECT_EQ(choice(fprop(100, DType::kFloat32, 21), {}), "cpu");
  EXPECT_EQ(choice(packed(256), {}), "cpu");
  EXPECT_EQ(choice(packed(257), {}), "fallback");
  Problem dgrad = packed(1);
  dgrad.kind = Kind::kDgrad;
  EXPECT_EQ(choice(dgrad, {}), "fallback");
}

TEST(Select, WideProductsOfManyRowsGetACopy) {
  EXPECT_TRUE(gathers_in_loader(kGpu, fprop(1000, DType::kBFloat16, kWidth, 1792)));
  EXPECT_FALSE(gathers_in_loader(kGpu, fprop(1000, DType::kBFloat16, kWidth, 1800)));
  EXPECT_TRUE(gathers_in_loader(kGpu, fprop(64, DType::kBFloat16, kWidth, 1800)));
  EXPECT_TRUE(gathers_in_loader({}, fprop(1000, DType::kBFloat16, kWidth, 1800)));
}

TEST(Select, OnlyAShardCutsItsBatchAndOnlyWhileThePartsHaveRows) {
  constexpr int64_t kRowBytes = 18 << 10;
  EXPECT_EQ(parts_of_batch({.count = 8, .rows = 1 << 18}, kRowBytes), 1);
  EXPECT_EQ(parts_of_batch({.count = 8, .rows = 1 << 18, .all_groups = 16}, kRowBytes), 2);
  EXPECT_EQ(parts_of_batch({.count = 8, .rows = 1 << 18, .all_groups = 256}, kRowBytes), 4);
  EXPECT_EQ(parts_of_batch({.count = 8, .rows = 1 << 18, .all_groups = 256}, 1024), 1);
}

class SelectOnGpu : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (!kWithCuda) GTEST_SKIP() << "this build has no GPU backend";
  }

  const Card card{GetParam()};
  const bool is_hopper = GetParam() == 90;
  const std::string best = is_hopper ? "hopper" : "portable";
};

TEST_P(SelectOnGpu, HopperTakesAlignedHalves) {
  EXPECT_EQ(choice(fprop(100), card), best);
  EXPECT_EQ(choice(fprop(100, DType::kFloat16), card), best);
  EXPECT_EQ(choice(fprop(100, DType::kFloat32), card), "portable");
  EXPECT_EQ(choice(fprop(100, DType::kBFloat16, 21), card), "portable");
  EXPECT_EQ(choice(fprop(100), {GetParam(), true}), "portable");
}

TEST_P(SelectOnGpu, WeightsStayPackedForFewRows) {
  EXPECT_EQ(choice(packed(256), card), best);
  EXPECT_EQ(choice(packed(257), card), is_hopper ? "hopper" : "fallback");
  Problem product = packed(257);
  product.out.data.first.dtype = DType::kFloat32;  // which Hopper's large tiles do not store
  EXPECT_EQ(choice(product, card), "fallback");
  product.groups.all_groups = int64_t{2} * kExperts;
  EXPECT_EQ(choice(product, card), best);
  product.groups.all_groups = 0;
  product.batch_invariant = true;
  EXPECT_EQ(choice(product, card), best);
  product.by_recipe = true;
  EXPECT_EQ(choice(product, card), "fallback");
}

TEST_P(SelectOnGpu, HopperLeavesShortSumsOfSeveralRowsToThePortableKernel) {
  EXPECT_EQ(choice(packed(4), card), best);
  EXPECT_EQ(choice(packed(5), card), "portable");
  EXPECT_EQ(choice(packed(24), card), "portable");
  const Problem down = packed(5);
  Problem up = packed(5);
  up.next = &down;
  EXPECT_EQ(choice(up, card), is_hopper ? "fallback" : "portable");
}

TEST_P(SelectOnGpu, ThePortableKernelTakesFewerFloat16RowsWithPackedWeights) {
  const auto in_float16 = [](int rows) {
    Problem product = packed(rows);
    product.a.data.first.dtype = product.out.data.first.dtype = DType::kFloat16;
    return product;
  };
  EXPECT_EQ(choice(in_float16(96), card), best);
  Problem product = in_float16(97);
  EXPECT_EQ(choice(product, card), is_hopper ? "hopper" : "fallback");
  product.batch_invariant = true;
  EXPECT_EQ(choice(product, card), best);
}

TEST_P(SelectOnGpu, OnlyHopperHasLargeTilesForPackedWeights) {
  const auto takes_large_tiles = [&](const Problem& product) {
    const Backend* backend = select(product, card);
    return backend != nullptr && backend->workspace != nullptr;
  };
  EXPECT_FALSE(takes_large_tiles(packed(24)));
  EXPECT_EQ(takes_large_tiles(packed(25)), is_hopper);
  EXPECT_EQ(takes_large_tiles(packed(1536)), is_hopper);
  EXPECT_FALSE(takes_large_tiles(packed(1537)));
  for (const int rows : {896, 897}) {
    Problem sorted = packed(rows);
    sorted.a.gathered = false;
    EXPECT_EQ(takes_large_tiles(sorted), is_hopper && rows == 896);
  }
  Problem dgrad = packed(1);
  dgrad.kind = Kind::kDgrad;
  dgrad.b.transposed = dgrad.a.gathered = false;
  EXPECT_EQ(takes_large_tiles(dgrad), is_hopper);
}

TEST_P(SelectOnGpu, OnlyHopperOverlapsTwoProductsOfFewRows) {
  for (const int rows : {64, 65}) {
    const Problem down = fprop(rows);
    Problem up = fprop(rows);
    up.epilogue = {.finish = Finish::kActivate, .activation = {.gated = false}};
    up.next = &down;
    EXPECT_EQ(choice(up, card), is_hopper && rows == 64 ? "hopper" : "fallback");
  }
}

TEST_P(SelectOnGpu, Fp8CodesAreActivatedInAPassOfTheirOwn) {
  Problem product = fprop(100, DType::kFloat8E4M3);
  product.a.gathered = false;
  product.b.data = product.b.data.transposed();
  product.out.data.first.dtype = DType::kBFloat16;
  EXPECT_EQ(choice(product, card), best);
  product.epilogue.finish = Finish::kActivate;
  EXPECT_EQ(choice(product, card), "fallback");
}

TEST_P(SelectOnGpu, ScalesThatLieFarApartGoToThePortableKernel) {
  Problem product = fprop(100, DType::kFloat8E4M3);
  product.a.gathered = false;
  product.b.data = product.b.data.transposed();
  product.b.scales = {stack(DType::kFloat32, kExperts, 2, 2), kScaleBlock, kScaleBlock};
  product.out.data.first.dtype = DType::kBFloat16;
  int64_t& stride = product.b.scales.values.first.row_stride;
  stride = UINT32_MAX;
  EXPECT_EQ(choice(product, card), best);
  ++stride;
  EXPECT_EQ(choice(product, card), "portable");
}

TEST_P(SelectOnGpu, SwizzledScalesCountWithTheirPadding) {
  constexpr int kLines = 64;
  for (const int cols : {(1 << 24) - 512, 1 << 24}) {
    quant::QuantizedTensor weight = kMxFp4;
    weight.rows = kLines;
    weight.cols = cols;
    weight.swizzled = true;
    weight.row.codes = stack(DType::kUInt8, kExperts, kLines, cols / 2);
    weight.row.scales = stack(DType::kUInt8, kExperts, 2 * kLines, cols / 32);
    Problem product = fprop(1, DType::kBFloat16, cols, kLines);
    product.b.quantized = &weight;
    product.b.transposed = true;
    EXPECT_EQ(choice(product, card), cols < 1 << 24 ? best : "portable");
  }
}

TEST_P(SelectOnGpu, HopperGathersOnlyAsManyRowsAsItCanNumber) {
  for (Problem product : {fprop(100), packed(100)}) {
    product.batch_invariant = true;
    product.groups.rows = cuda::kMaxMapLength;
    EXPECT_EQ(choice(product, card), best);
    ++product.groups.rows;
    EXPECT_EQ(choice(product, card), "portable");
  }
}

TEST_P(SelectOnGpu, HopperGathersCodesFromAtMost64GiB) {
  Problem product = fprop(100, DType::kFloat8E4M3);
  product.b.data = product.b.data.transposed();
  product.epilogue.finish = Finish::kActivate;
  Matrix& tokens = product.a.data.first;
  tokens.rows = (int64_t{64} << 30) / kWidth;
  EXPECT_NE(choice(product, card), "hopper");
  --tokens.rows;
  EXPECT_EQ(choice(product, card) == "hopper", is_hopper);
}

TEST_P(SelectOnGpu, CublasLtTakesLargeBatchesOnABlackwellThatPassedItsTrial) {
  const Card passed{.compute_capability = GetParam(), .paths = cublaslt::offered_paths(GetParam())};
  const std::string fastest = GetParam() == 100 ? "cublaslt" : best;
  Problem product = fprop(65);
  EXPECT_EQ(choice(product, passed), fastest);
  EXPECT_EQ(choice(product, {GetParam(), false, ~0U}), fastest);
  EXPECT_EQ(choice(product, {GetParam(), false, TURNOUT_PATH_GROUPED_MXFP8}), best);
  EXPECT_EQ(choice(product, {GetParam(), true, passed.paths}), "portable");
  EXPECT_EQ(choice(fprop(64), passed), best);
  EXPECT_EQ(choice(fprop(65, DType::kFloat32), passed), "portable");
  EXPECT_EQ(choice(packed(256), passed), best);
  product.batch_invariant = true;
  EXPECT_EQ(choice(product, passed), best);
}

TEST_P(SelectOnGpu, InfoNamesEachChoiceAndWhetherItWasTested) {
  std::map<std::string, Choice> said;
  for (const Choice& entry : choices({GetParam(), false, cublaslt::offered_paths(GetParam())}))
    said[entry.products] = entry;
  const bool is_b200 = GetParam() == 100;
  EXPECT_EQ(said.at("large batches in bfloat16 and float16").backend, is_b200 ? "cublaslt" : best);
  EXPECT_EQ(said.at("the MXFP8 recipe").backend, is_b200 ? "cublaslt" : "dequantized for " + best);
  EXPECT_EQ(said.at("the MXFP8 recipe").testing.starts_with("never tested on any card"), is_b200);
  EXPECT_EQ(said.at("float32").backend, "portable");
  for (const char* products :
       {"decoding", "batch_invariant", "decoding with quantized weights", "the FP8 recipes"}) {
    EXPECT_EQ(said.at(products).backend, best) << products;
    EXPECT_EQ(said.at(products).testing.ends_with("never on this kind of card"), !is_hopper);
  }
}

INSTANTIATE_TEST_SUITE_P(Cards, SelectOnGpu, testing::Values(80, 86, 89, 90, 100, 120),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace turnout::gemm
