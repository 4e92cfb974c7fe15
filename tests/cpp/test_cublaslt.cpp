// The cuBLASLt backend with no GPU: its arrays of shapes and pointers go to a loop over dense products.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "gemm/cublaslt/trial.h"
#include "gemm/select.h"
#include "stand_in/dense_product.h"

namespace turnout::gemm::cublaslt {
namespace {

using stand_in::DenseProduct;

// Decodes each term once.
void compute(const DenseProduct& product) {
  const int64_t depth = product.depth();
  const auto terms_of = [&](const stand_in::Dense& operand, int64_t lines, bool are_columns) {
    std::vector<float> terms(lines * depth);
    for (int64_t i = 0; i < lines * depth; ++i) terms[i] = operand.term(i / depth, i % depth, are_columns);
    return terms;
  };
  const std::vector<float> a = terms_of(product.a, product.d.rows, product.transpose_a);
  const std::vector<float> b = terms_of(product.b, product.d.cols, !product.transpose_b);
  for (int64_t col = 0; col < product.d.cols; ++col) {
    for (int64_t row = 0; row < product.d.rows; ++row) {
      const float* line = a.data() + row * depth;
      product.finish(row, col, std::inner_product(line, line + depth, b.data() + col * depth, 0.0F));
    }
  }
}

// The library, after `alter` has had its way with each product.
Multiply library(const std::function<void(DenseProduct&)>& alter = [](DenseProduct&) {}) {
  return [=](void* /*stream*/, const cuda::BlasGroups& groups, void* /*workspace*/) {
    for (int i = 0; i < groups.count; ++i) {
      const auto of = [&](const cuda::BlasMatrices& all) -> stand_in::Dense {
        return {all.dtype,   all.data[i],
                all.rows[i], all.cols[i],
                all.ld[i],   all.scales != nullptr ? static_cast<const uint8_t*>(all.scales[i]) : nullptr};
      };
      DenseProduct product{of(groups.a),       of(groups.b),       of(groups.d),      of(groups.d),
                           groups.transpose_a, groups.transpose_b, *groups.alphas[i], *groups.betas[i]};
      ASSERT_STREQ(product.broken_rule(), nullptr);
      alter(product);
      compute(product);
    }
  };
}

std::string verdict(turnout_path path, const Multiply& multiply) {
  try {
    hold_trial(path, {kDLCPU, 0}, nullptr, multiply);
    return "passed";
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(Trial, ARightLibraryPasses) {
  EXPECT_EQ(verdict(TURNOUT_PATH_GROUPED, library()), "passed");
  EXPECT_EQ(verdict(TURNOUT_PATH_GROUPED_MXFP8, library()), "passed");
}

TEST(Trial, AWrongOneIsCaught) {
  const auto expect_caught = [](turnout_path path, const std::string& product, const auto& alter) {
    const std::string said = verdict(path, library(alter));
    EXPECT_TRUE(said.starts_with("in " + product + ", ") && said.ends_with("turnout's kernels")) << said;
  };
  // As cuBLAS 13.2 does.
  expect_caught(TURNOUT_PATH_GROUPED, "a wgrad", [](DenseProduct& product) {
    if (product.depth() == 0) product.d.cols = 0;
  });
  expect_caught(TURNOUT_PATH_GROUPED, "an fprop", [](DenseProduct& product) {
    if (product.d.cols == 1) product.d.cols = 0;
  });
  expect_caught(TURNOUT_PATH_GROUPED, "an fprop with a bias",
                [](DenseProduct& product) { product.alpha = 1; });
  expect_caught(TURNOUT_PATH_GROUPED_MXFP8, "an fprop", [](DenseProduct& product) { product.b.scales += 4; });
  EXPECT_EQ(verdict(TURNOUT_PATH_GROUPED, [](auto&&...) { fail(TURNOUT_UNSUPPORTED, "no kernel"); }),
            "in an fprop, no kernel");
}

// What the trial leaves out is our own work around the library. Sums of small integers are exact.
class AroundTheLibrary : public testing::Test {
 protected:
  static constexpr int kGroups = 3;
  static constexpr int kTokens = 20;
  static constexpr int kRows = 2 * kTokens;
  static constexpr int kIn = 24;
  static constexpr int kOut = 16;

  AroundTheLibrary() {
    for (int row = 0; row < kRows; ++row) order_[row] = row * 7 % kRows;
    std::array<int32_t, kGroups + 1> sizes{2, 21, 0, 13};
    fill_group_table({}, Matrix::packed(sizes.data(), DType::kInt32, kGroups + 1, 1), {1}, product.groups);
  }

  MatrixStack integers(int64_t count, int64_t rows, int64_t cols, DType dtype = DType::kBFloat16) {
    std::vector<float>& memory = memory_.emplace_back(count * rows * cols);
    const Matrix all = Matrix::packed(memory.data(), dtype, 1, std::ssize(memory));
    for (int64_t i = 0; i < all.cols; ++i)
      all.store_float(0, i, static_cast<float>(generator_() % 5) / 4 - 0.5F);
    return {Matrix::packed(memory.data(), dtype, rows, cols), count, rows * cols};
  }

  // Whether the backend ran, in a workspace `shortfall` bytes smaller than a query asks for.
  bool attempt_product(const Multiply& multiply, size_t shortfall = 0) {
    size_t bytes = 0;
    turnout_context context{sizeof(turnout_context), nullptr, nullptr, 0, &bytes};
    bool ran = false;
    const auto call_once = [&] {
      Call call(&context);
      Stage::perform(call, [&](const Stage& stage) { ran = attempt(stage, product, multiply); });
    };
    call_once();
    std::vector<uint8_t> workspace(bytes - shortfall, 0xFF);
    context = {sizeof(turnout_context), nullptr, workspace.data(), workspace.size(), nullptr};
    call_once();
    return ran;
  }

  void expect_same_as_our_kernels() {
    ASSERT_TRUE(takes(product));
    const auto restore = [&](const auto& from) {
      for (size_t i = 0; i < from.size(); ++i) std::ranges::copy(from[i], memory_[i].begin());
    };
    const auto before = memory_;
    gemm::run(Stage::without_scratch({}), product);
    const auto ours = memory_;
    restore(before);
    ASSERT_TRUE(attempt_product(library()));
    for (size_t i = 0; i < ours.size(); ++i) {
      const auto as_halves = [](const std::vector<float>& memory) {
        return Matrix::packed(const_cast<float*>(memory.data()), DType::kBFloat16, 1, 2 * std::ssize(memory));
      };
      for (int64_t j = 0; j < 2 * std::ssize(ours[i]); ++j)
        ASSERT_EQ(as_halves(memory_[i]).load_float(0, j), as_halves(ours[i]).load_float(0, j))
            << i << ", " << j;
    }
  }

 private:
  std::vector<std::vector<float>> memory_;
  std::mt19937 generator_;
  std::array<int32_t, kRows> order_{};
  GroupSummary summary_{};
  std::array<GroupSpan, kGroups> spans_{};

 protected:
  Problem product{.groups = {&summary_, spans_.data(), kGroups, kRows},
                  .slots = {order_.data(), 2},
                  .a = {.data = integers(1, kTokens, kIn), .gathered = true},
                  .b = {integers(kGroups, kIn, kOut)},
                  .out = {integers(1, kRows, kOut)}};
};

TEST_F(AroundTheLibrary, GathersAddsABiasWeighsAndZeroesTheOtherRows) {
  product.slots.weights = integers(1, kTokens, 2).first;
  product.epilogue = {.bias = integers(1, kGroups, kOut).first, .zero_fill = true};
  expect_same_as_our_kernels();
}

TEST_F(AroundTheLibrary, ActivatesAPair) {
  product.second.b = {integers(kGroups, kIn, kOut)};
  product.epilogue = {.finish = Finish::kActivate, .bias = integers(1, kGroups, 2 * kOut).first};
  expect_same_as_our_kernels();
  product.epilogue.preactivation = integers(1, kRows, 2 * kOut).first;
  expect_same_as_our_kernels();
}

TEST_F(AroundTheLibrary, DifferentiatesTheActivation) {
  product.kind = Kind::kDgrad;
  product.b = {integers(kGroups, kOut, kIn).transposed()};
  product.epilogue = {.finish = Finish::kActivateGrad,
                      .preactivation = integers(1, kRows, 2 * kOut).first,
                      .grad_preactivation = integers(1, kRows, 2 * kOut).first};
  expect_same_as_our_kernels();
}

TEST_F(AroundTheLibrary, GathersInAWgrad) {
  product.kind = Kind::kWgrad;
  product.b = {integers(1, kRows, kOut)};
  product.out = {integers(kGroups, kOut, kIn).transposed()};
  expect_same_as_our_kernels();
}

TEST_F(AroundTheLibrary, DeclinesWithoutRoomOrAKernel) {
  EXPECT_FALSE(attempt_product(library(), 1));
  EXPECT_FALSE(attempt_product([](auto&&...) { fail(TURNOUT_UNSUPPORTED, "no kernel"); }));
  EXPECT_THROW(attempt_product([](auto&&...) { fail(TURNOUT_DEVICE_ERROR, "a fault"); }), Error);
}

TEST_F(AroundTheLibrary, LeavesWhatBreaksItsRulesOrWouldBeRoundedTwice) {
  const auto takes_after = [&](const auto& change) {
    Problem changed = product;
    change(changed);
    return takes(changed);
  };
  EXPECT_TRUE(takes(product));
  EXPECT_FALSE(takes_after([](Problem& p) { p.a.data.first = p.a.matrix().advanced(1); }));
  EXPECT_FALSE(takes_after([](Problem& p) { p.b.data.stride += 4; }));
  EXPECT_FALSE(takes_after([](Problem& p) { p.b.data.first.row_stride = 0; }));
  EXPECT_FALSE(takes_after([](Problem& p) { p.out.data.first.cols = 12; }));
  EXPECT_FALSE(takes_after([](Problem& p) { p.out.data.first.dtype = DType::kFloat16; }));
  EXPECT_FALSE(
      takes_after([&](Problem& p) { p.epilogue.bias = integers(1, kGroups, kOut, DType::kFloat32).first; }));
  EXPECT_FALSE(takes_after([](Problem& p) { p.adapter = {p.a, p.b}; }));
  EXPECT_FALSE(takes_after([](Problem& p) {
    p.kind = Kind::kDgrad;
    p.second.b = p.b;
  }));
}

TEST_F(AroundTheLibrary, LeavesAPairWhoseUpsWouldStartMisaligned) {
  product.epilogue = {.finish = Finish::kActivate};
  for (const int width : {kOut, kOut - 4}) {
    product.b = product.second.b = {integers(kGroups, width, kIn).transposed()};
    product.out.data.first.cols = width;
    EXPECT_EQ(takes(product), width == kOut);
  }
}

TEST(VerifyGpu, RefusesBadArguments) {
  turnout_verdict verdict{};
  EXPECT_EQ(turnout_verify_gpu(0, nullptr, nullptr), TURNOUT_INVALID_VALUE);
  EXPECT_EQ(turnout_verify_gpu(0, nullptr, &verdict), TURNOUT_INVALID_VALUE);
  verdict.struct_size = sizeof(verdict);
  EXPECT_NE(turnout_verify_gpu(-1, nullptr, &verdict), TURNOUT_OK);
  EXPECT_TRUE(std::string(turnout_last_error()).starts_with("turnout_verify_gpu: "));
}

}  // namespace
}  // namespace turnout::gemm::cublaslt
