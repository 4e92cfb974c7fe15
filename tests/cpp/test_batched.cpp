#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "core/narrow_floats.h"
#include "gemm/batched/elementwise.h"
#include "gemm/batched/pieces.h"
#include "gemm/cublaslt/batched.h"
#include "host_tensor.h"

namespace turnout::gemm::batched {
namespace {

constexpr Extent kSizes{2, 150, 140, 170};

// Interleaved MXFP8 codes of small integers with scales from 1/2 to 2, so that float32 sums are exact.
class RandomOperand {
 public:
  RandomOperand(int64_t lines, bool transposed, bool columnwise, bool swizzled, uint32_t seed) {
    const int64_t rows = transposed ? kSizes.depth : lines;
    const int64_t cols = transposed ? lines : kSizes.depth;
    grid_ = quant::scale_grid({}, columnwise, static_cast<int>(rows), static_cast<int>(cols));
    codes_.resize(kSizes.batches * rows * cols);
    scales_.resize(kSizes.batches * grid_.size());
    std::mt19937 random(seed);
    constexpr std::array<uint8_t, 5> kCodes{0x00, 0x38, 0x44, 0xB8, 0xC0};
    for (uint8_t& code : codes_) code = kCodes.at(random() % kCodes.size());
    for (uint8_t& scale : scales_) scale = 126 + random() % 3;
    const Matrix scales =
        Matrix::packed(scales_.data(), DType::kUInt8, grid_.padded_outer, grid_.padded_inner);
    operand = {
        {{codes_.data(), rows, cols, kSizes.batches * cols, 1, DType::kFloat8E4M3}, kSizes.batches, cols},
        transposed,
        {scales, kSizes.batches, grid_.size()},
        swizzled,
        columnwise};
    for (int batch = 0; batch < kSizes.batches; ++batch) {
      for (int line = 0; line < lines; ++line) {
        for (int i = 0; i < kSizes.depth; ++i)
          values.push_back(transposed ? decode(batch, i, line) : decode(batch, line, i));
      }
    }
  }

  Operand operand;
  std::vector<float> values;  // [batches, lines, depth]

 private:
  float decode(int batch, int row, int col) const {
    const int outer = operand.columnwise ? col : row;
    const int inner = (operand.columnwise ? row : col) / 32;
    const int64_t place =
        operand.swizzled ? grid_.swizzled_index(outer, inner) : int64_t{outer} * grid_.padded_inner + inner;
    return std::ldexp(decode_fp8<E4M3>(*operand.stored[batch].at<uint8_t>(row, col)),
                      scales_[batch * grid_.size() + place] - 127);
  }

  quant::ScaleGrid grid_;
  std::vector<uint8_t> codes_;
  std::vector<uint8_t> scales_;
};

MatrixStack dense(std::vector<float>& values, int64_t rows, int64_t cols) {
  return {Matrix::packed(values.data(), DType::kFloat32, rows, cols), kSizes.batches, rows * cols};
}

void run_in_pieces(const Product& product, const Plan& plan) {
  std::vector<uint8_t> workspace(size_t{2} << 20, 0xFF);
  const turnout_context context{sizeof(turnout_context), nullptr, workspace.data(), workspace.size()};
  Call call(&context);
  Pieces pieces(call, product, plan);
  ASSERT_TRUE(call.ready());
  pieces.run();
}

TEST(BatchedPieces, EveryCutOfEveryLayoutGivesTheWholeProduct) {
  std::set<std::array<bool, 4>> cuts;
  for (uint32_t layout = 0; layout < 16; ++layout) {
    const auto has = [&](uint32_t bit) { return (layout >> bit & 1U) != 0; };
    RandomOperand left(kSizes.rows, has(0), has(0), has(3), 1);
    RandomOperand right(kSizes.cols, has(1), has(2), has(3), 2);
    const std::vector<float> start(kSizes.batches * kSizes.rows * kSizes.cols, 3);
    std::vector<float> want = start;
    const MatrixStack exact = dense(want, kSizes.rows, kSizes.cols);
    run({}, Blend{.out = exact,
                  .left = dense(left.values, kSizes.rows, kSizes.depth),
                  .right = dense(right.values, kSizes.cols, kSizes.depth),
                  .c = exact,
                  .alpha = 2,
                  .beta = -1});
    std::vector<float> got = start;
    const MatrixStack out = dense(got, kSizes.rows, kSizes.cols);
    const Product product{left.operand, right.operand, out, out, 2, -1};
    std::vector<Plan> plans;
    for (const int64_t bound : {500000, 100000, 1}) plans.push_back(choose_plan(product, false, bound));
    if (!has(3)) plans.push_back({{1, 128, 128, 128}, false, true, true, true});
    for (const Plan& plan : plans) {
      std::ranges::copy(start, got.begin());
      run_in_pieces(product, plan);
      EXPECT_TRUE(got == want) << "layout " << layout << " in pieces of " << plan.piece.rows << " rows";
      cuts.insert({plan.piece.batches > 1, plan.piece.rows < kSizes.rows, plan.piece.cols < kSizes.cols,
                   plan.piece.depth < kSizes.depth});
    }
  }
  EXPECT_GE(cuts.size(), 4U);
}

size_t gpu_workspace_bytes(const Extent& sizes, bool weight_grad) {
  const auto [batches, n, m, k] = sizes;
  const auto tensor = [](std::vector<int64_t>& shape, uint8_t code, uint8_t bits) {
    return DLTensor{nullptr, {kDLCUDA, 0}, 3, {code, bits, 1}, shape.data(), nullptr, 0};
  };
  const auto shape_of = [&](int64_t lines, int64_t depth) {
    return weight_grad ? std::vector{sizes.batches, depth, lines} : std::vector{sizes.batches, lines, depth};
  };
  std::vector<std::vector<int64_t>> shapes{
      shape_of(m, k), shape_of(m, k / 32), shape_of(n, k), shape_of(n, k / 32), {batches, n, m}};
  const std::array tensors{tensor(shapes[0], kDLUInt, 8), tensor(shapes[1], kDLUInt, 8),
                           tensor(shapes[2], kDLUInt, 8), tensor(shapes[3], kDLUInt, 8),
                           tensor(shapes[4], kDLBfloat, 16)};
  const turnout_strided_batched_gemm_args args{.struct_size = sizeof(args),
                                               .batch_count = batches,
                                               .m = m,
                                               .n = n,
                                               .k = k,
                                               .alpha = 1,
                                               .a = tensors.data(),
                                               .lda = shapes[0][2],
                                               .stride_a = m * k,
                                               .a_scale = &tensors[1],
                                               .transpose_a = weight_grad ? 0 : 1,
                                               .b = &tensors[2],
                                               .ldb = shapes[2][2],
                                               .stride_b = n * k,
                                               .b_scale = &tensors[3],
                                               .transpose_b = weight_grad ? 1 : 0,
                                               .d = &tensors[4],
                                               .ldd = m,
                                               .stride_d = m * n};
  size_t bytes = 0;
  const turnout_context query{.struct_size = sizeof(turnout_context), .query_workspace_bytes = &bytes};
  EXPECT_EQ(turnout_strided_batched_gemm(&args, &query), TURNOUT_OK) << turnout_last_error();
  return bytes;
}

TEST(BatchedPlan, ScratchIsBoundedForAnySizes) {
  constexpr size_t kBound = kGpuScratchBytes + (size_t{33} << 20);
  for (const Extent& sizes : {Extent{64, 8192, 1024, 4096}, Extent{2, 1 << 24, 1024, 4096},
                              Extent{2, 1024, 4096, 1 << 24}, Extent{1 << 20, 64, 1 << 16, 1024}}) {
    EXPECT_LE(gpu_workspace_bytes(sizes, false), kBound);
    EXPECT_LE(gpu_workspace_bytes(sizes, true), kBound);
  }
}

TEST(BatchedPlan, FewRowsDoNotWidenTheWeightsIntoScratch) {
  EXPECT_LT(gpu_workspace_bytes({16, 32, 2048, 2048}, false), size_t{16} * 2048 * 2048 / 8);
}

// Element (row, col) of one batch, as cuBLASLt finds it.
float element(const cuda::BlasMatrix& matrix, bool transposed, int64_t batch, int64_t row, int64_t col) {
  if (transposed) std::swap(row, col);
  EXPECT_TRUE(row < matrix.rows && col < matrix.cols);
  return static_cast<const float*>(matrix.data)[batch * matrix.stride + col * matrix.ld + row];
}

TEST(BatchedColumnMajor, BlasComputesTheSameProduct) {
  std::vector<float> inputs(1000);
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = static_cast<float>(i * i % 13);
  const auto operand = [&](int64_t first, int64_t lines, bool transposed) {
    const Matrix stored{&inputs[first], lines, 7, 30, 1};
    return Operand{{transposed ? Matrix{stored.data, 7, lines, 30, 1} : stored, kSizes.batches, 9},
                   transposed};
  };
  for (const int layout : {0, 1, 2, 3}) {
    std::vector<float> results(kSizes.batches * 4 * 5);
    const MatrixStack bias{{&inputs[900], 4, 5, 0, 1}, kSizes.batches, 5};
    const Product product{
        operand(0, 4, layout % 2 == 1), operand(400, 5, layout >= 2), bias, dense(results, 4, 5), 2, 3};
    run_on_cpu(product);
    const cuda::BlasProduct blas = column_major(product);
    ASSERT_EQ(blas.batches, kSizes.batches);
    ASSERT_EQ(blas.transpose_a ? blas.a.rows : blas.a.cols, 7);
    for (int64_t index = 0; index < std::ssize(results); ++index) {
      const int64_t batch = index / 20;
      const int64_t row = index % blas.d.rows;
      const int64_t col = index / blas.d.rows % blas.d.cols;
      float sum = 0;
      for (int i = 0; i < 7; ++i)
        sum += element(blas.a, blas.transpose_a, batch, row, i) *
               element(blas.b, blas.transpose_b, batch, i, col);
      EXPECT_EQ(element(blas.d, false, batch, row, col),
                blas.alpha * sum + blas.beta * element(blas.c, false, batch, row, col));
    }
  }
}

TEST(BatchedColumnMajor, NativeMxFp8TakesOnlyWhatBlackwellReads) {
  alignas(16) std::array<uint8_t, 32> bytes{};
  const MatrixStack codes{{bytes.data(), 32, 64, 128, 1, DType::kFloat8E4M3}, 2, 64};
  const Operand operand{codes, false, codes, true, false};
  const Product fitting{.left = operand, .right = operand, .out = {{bytes.data(), 32, 32, 32, 1}, 2, 1024}};
  const auto fits_after = [&](auto change) {
    Product product = fitting;
    change(product);
    return fits_native_mxfp8(product);
  };
  EXPECT_TRUE(fits_native_mxfp8(fitting));
  EXPECT_FALSE(fits_after([](Product& p) { p.left.swizzled = false; }));
  EXPECT_FALSE(fits_after([](Product& p) { p.right.columnwise = true; }));
  EXPECT_FALSE(fits_after([](Product& p) { p.right.stored.stride = 72; }));
  EXPECT_FALSE(fits_after([&](Product& p) { p.left.scales.first.data = &bytes[4]; }));
  EXPECT_FALSE(fits_after(
      [](Product& p) { p.left.stored.first.dtype = p.right.stored.first.dtype = DType::kFloat8E5M2; }));
}

TEST(BatchedApi, RefusesExactlyTheOutputsThatOverlapThemselves) {
  HostTensor<float> d({200}, std::vector<float>(200));
  HostTensor<float> none({0}, {});
  for (int64_t draw = 0; draw < int64_t{3} * 4 * 4 * 8 * 14; ++draw) {
    const int64_t m = 1 + draw % 3;
    const int64_t n = 1 + draw / 3 % 4;
    const int64_t count = 1 + draw / 12 % 4;
    const int64_t ld = m + draw / 48 % 8;
    const int64_t stride = draw / 384;
    std::set<int64_t> places;
    for (int64_t i = 0; i < count * n * m; ++i) places.insert(i / (n * m) * stride + i / m % n * ld + i % m);
    const turnout_status status = call_with_workspace(turnout_strided_batched_gemm, {.batch_count = count,
                                                                                     .m = m,
                                                                                     .n = n,
                                                                                     .a = none.view(),
                                                                                     .lda = m,
                                                                                     .b = none.view(),
                                                                                     .d = d.view(),
                                                                                     .ldd = ld,
                                                                                     .stride_d = stride});
    EXPECT_EQ(status, std::ssize(places) == count * n * m ? TURNOUT_OK : TURNOUT_INVALID_VALUE) << draw;
  }
}

TEST(BatchedApi, RefusesNativeMxFp8OnTheCpu) {
  HostTensor<uint8_t> codes({32}, std::vector<uint8_t>(32, 0x38));
  HostTensor<uint8_t> scale({1, 1, 1}, {128});
  HostTensor<float> d({1}, {0});
  turnout_strided_batched_gemm_args args{.batch_count = 1,
                                         .m = 1,
                                         .n = 1,
                                         .k = 32,
                                         .alpha = 1,
                                         .native_mxfp8 = 1,
                                         .a = codes.view(),
                                         .lda = 32,
                                         .a_scale = scale.view(),
                                         .transpose_a = 1,
                                         .b = codes.view(),
                                         .ldb = 32,
                                         .b_scale = scale.view(),
                                         .d = d.view(),
                                         .ldd = 1};
  EXPECT_EQ(call_with_workspace(turnout_strided_batched_gemm, args), TURNOUT_UNSUPPORTED);
  EXPECT_NE(std::string(turnout_last_error()).find("native_mxfp8 needs a Blackwell GPU"), std::string::npos);
  EXPECT_EQ(d.values[0], 0);
  args.native_mxfp8 = 0;
  EXPECT_EQ(call_with_workspace(turnout_strided_batched_gemm, args), TURNOUT_OK);
  EXPECT_EQ(d.values[0], 128);
}

}  // namespace
}  // namespace turnout::gemm::batched
