// The scaled products against plain float64 loops, on each backend that this machine has.
#include <array>
#include <iostream>
#include <tuple>
#include <utility>

#include "core/narrow_floats.h"
#include "product_fixture.h"

namespace turnout::gemm {
namespace {

constexpr DType kE4M3 = DType::kFloat8E4M3;
constexpr DType kE5M2 = DType::kFloat8E5M2;

// The lines and the depth that share a scale.
struct Blocks {
  int32_t lines;
  int32_t depth;
  bool lines_contiguous = false;
};

constexpr Blocks kUnscaled{-1, -1};
constexpr Blocks kPerMatrix{0, 0};

struct Scaling {
  const char* name;
  Blocks left;
  Blocks right;
};

constexpr std::array kScalings{
    Scaling{"per matrix", kPerMatrix, kPerMatrix}, Scaling{"1x128 by 128x128", {1, 128}, {128, 128}},
    Scaling{"1x128 by 1x128", {1, 128, true}, {1, 128, true}},
    Scaling{"none by 128x128", kUnscaled, {128, 128, true}}, Scaling{"3x50 by 128x1", {3, 50}, {128, 1}}};

struct Types {
  DType left;
  DType right;
  bool depth_contiguous = true;  // in the right operand
};

// [lines, depth] for each group, or once for all of them.
struct Lines {
  MatrixStack values;
  Scales scales;

  double at(int32_t group, int32_t line, int32_t depth) const {
    const Matrix matrix = values[group];
    const double scale = scales.values ? *scales.at(group, line, depth) : 1;
    if (size_of(matrix.dtype) > 1) return scale * matrix.load_float(line, depth);
    const uint8_t code = *matrix.at<uint8_t>(line, depth);
    return scale * (matrix.dtype == kE4M3 ? decode_fp8<E4M3>(code) : decode_fp8<E5M2>(code));
  }
};

struct Part {
  int32_t first;
  int32_t count;
};

std::vector<double> dequantized(const Lines& operand, int32_t group, Part lines, Part depth) {
  std::vector<double> values;
  for (int32_t line = lines.first; line < lines.first + lines.count; ++line) {
    for (int32_t i = 0; i < depth.count; ++i) values.push_back(operand.at(group, line, depth.first + i));
  }
  return values;
}

struct Sum {
  double value = 0;
  double typical = 0;  // the root of the sum of its terms' squares
};

// Appends the products of some lines of `left` with every line of `right`, row after row.
void multiply(const Lines& left, const Lines& right, int32_t group, Part lines, Part depth,
              std::vector<Sum>& sums) {
  const auto cols = static_cast<int32_t>(right.values.first.rows);
  const std::vector<double> a = dequantized(left, group, lines, depth);
  const std::vector<double> b = dequantized(right, group, {0, cols}, depth);
  for (int64_t i = 0; i < int64_t{lines.count} * cols; ++i) {
    const double* row = a.data() + i / cols * depth.count;
    const double* col = b.data() + i % cols * depth.count;
    double value = 0;
    double squares = 0;
#pragma omp simd reduction(+ : value, squares)
    for (int32_t k = 0; k < depth.count; ++k) {
      const double term = row[k] * col[k];
      value += term;
      squares += term * term;
    }
    sums.push_back({value, std::sqrt(squares)});
  }
}

struct Result {
  DType dtype;
  bool accumulate = false;
  bool plain = true;  // or else with bias and zero_fill, or stored transposed
};

constexpr std::array kResults{Result{DType::kFloat32},
                              Result{DType::kFloat32, false, false},
                              Result{DType::kFloat32, true},
                              Result{DType::kFloat32, true, false},
                              Result{DType::kBFloat16},
                              Result{DType::kBFloat16, false, false},
                              Result{DType::kFloat16, false, false}};

using Case = std::tuple<Target, Types, Shape>;

class ScaledProducts : public ProductTest, public testing::WithParamInterface<Case> {
 protected:
  ScaledProducts() : ProductTest(std::get<0>(GetParam()), std::get<2>(GetParam())) {}

  void TearDown() override {
    if (worst_ > 0) std::cout << "worst error of a float32 result: " << worst_ << " of its terms' norm\n";
    ProductTest::TearDown();
  }

  // With `count` 1, every group has the same values and the same block scales.
  Lines operand(DType dtype, int64_t count, int64_t lines, int64_t depth, Blocks blocks,
                bool depth_contiguous = true) {
    Matrix memory = random(count * lines, depth, DType::kBFloat16);
    if (dtype != memory.dtype) memory = encoded(memory, dtype);
    Lines result{stack_of(memory, !depth_contiguous, count)};
    if (blocks.lines == kPerMatrix.lines) {
      result.scales.values = {{random_scales(kGroups, 1).data, 1, 1, 0, 0}, kGroups, 1};
    } else if (blocks.lines != kUnscaled.lines) {
      const Matrix scales = random_scales(count * ceil_div<int64_t>(lines, blocks.lines),
                                          ceil_div<int64_t>(depth, blocks.depth));
      result.scales = {stack_of(scales, blocks.lines_contiguous, count), blocks.lines, blocks.depth};
      if (count == 1) result.scales.values.stride = 0;
    }
    if (count == 1) result.values.stride = 0;
    return result;
  }

  std::pair<Lines, Lines> row_operands(const Scaling& scaling, int64_t depth) {
    return {operand(types.left, 1, all_rows, depth, scaling.left),
            operand(types.right, kGroups, n, depth, scaling.right, types.depth_contiguous)};
  }

  Problem row_product(const Lines& x, const Lines& w, DType result) {
    return {.groups = groups,
            .a = {x.values, x.scales},
            .b = {w.values.transposed(), w.scales},
            .out = Operand::rows(blank(all_rows, n, result))};
  }

  Matrix filled(int64_t rows, int64_t cols, const Result& result) {
    return result.accumulate ? random(rows, cols, result.dtype) : blank(rows, cols, result.dtype);
  }

  Matrix copy_of(Matrix matrix, int64_t elements) {
    const int64_t bytes = elements * size_of(matrix.dtype);
    matrix.data = std::memcpy(allocate<char>(bytes), matrix.data, bytes);
    return matrix;
  }

  // The first `rows` of `got` are `sums` plus `added`, rounded once.
  void expect_sums(const Matrix& got, int64_t rows, const Sum* sums, const Reference& added) {
    // Hopper's FP8 tensor cores keep about 13 bits of a running sum.
    const bool coarse = backend == Target::kHopper && shape != Shape::kOdd && size_of(types.left) == 1;
    const double summing = coarse ? 0x1p-8 : 1e-5;
    double rounding = 0x1p-22;
    if (got.dtype != DType::kFloat32) rounding = got.dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
    for (int64_t i = 0; i < rows * got.cols; ++i) {
      const int64_t row = i / got.cols;
      const int64_t col = i % got.cols;
      const double want = sums[i].value + added(row, col);
      const double size = sums[i].typical + std::abs(sums[i].value);
      const double error = std::abs(got.load_float(row, col) - want);
      const double least = got.dtype == DType::kFloat16 ? 0x1p-25 : 0;
      if (error <= summing * size + rounding * std::abs(want) + least) {
        if (got.dtype == DType::kFloat32 && size > 1) worst_ = std::max(worst_, error / sums[i].typical);
        continue;
      }
      FAIL() << got.load_float(row, col) << " instead of " << want << " at " << row << ", " << col;
    }
  }

  void check_rows(const Scaling& scaling, int64_t depth);
  void check_groups(const Scaling& scaling);

  const Types types = std::get<1>(GetParam());
  // Several steps along the sum, of which the last is short, and a short last tile.
  const int64_t in = shape == Shape::kOdd ? 149 : 400;
  const int64_t n = shape == Shape::kOdd ? 133 : 272;

 private:
  Matrix encoded(const Matrix& values, DType dtype) {
    const Matrix codes = blank(values.rows, values.cols, dtype);
    std::transform(
        values.at<BFloat16>(0), values.at<BFloat16>(values.rows), codes.at<uint8_t>(0), [&](BFloat16 value) {
          return dtype == kE4M3 ? encode_fp8<E4M3>(to_float(value)) : encode_fp8<E5M2>(to_float(value));
        });
    return codes;
  }

  double worst_ = 0;
};

std::string describe(const Scaling& scaling, const Result& result) {
  return std::string(scaling.name) + " into " + name_of(result.dtype) + (result.plain ? "" : ", not plain") +
         (result.accumulate ? ", accumulating" : "");
}

void ScaledProducts::check_rows(const Scaling& scaling, int64_t depth) {
  const auto [x, w] = row_operands(scaling, depth);
  // What the rows outside the groups hold reaches no result.
  std::memset(x.values.first.advanced(covered_rows * depth).data, 0xFF,
              (all_rows - covered_rows) * depth * size_of(types.left));
  std::vector<Sum> sums;
  for (int32_t group = 0, begin = 0; group < kGroups; begin += sizes[group++]) {
    multiply(x, w, group, {begin, sizes[group]}, {0, static_cast<int32_t>(depth)}, sums);
  }
  for (const Result& result : kResults) {
    SCOPED_TRACE(describe(scaling, result));
    Problem product = row_product(x, w, result.dtype);
    product.out.data.first = filled(all_rows, n, result);
    product.epilogue.accumulate = result.accumulate;
    product.epilogue.zero_fill = !result.plain && !result.accumulate;
    if (!result.plain) product.epilogue.bias = random(kGroups, n, result.dtype);
    const Matrix before = copy_of(product.out.data.first, all_rows * n);
    compute(product);
    expect_sums(product.out.data.first, covered_rows, sums.data(), [&](int64_t row, int64_t col) {
      return (result.accumulate ? double{before.load_float(row, col)} : 0) +
             (product.epilogue.bias ? product.epilogue.bias.load_float(group_of(row), col) : 0);
    });
    if (product.epilogue.zero_fill) std::memset(before.data, 0, all_rows * n * size_of(result.dtype));
    EXPECT_TRUE(same_bits(before.advanced(covered_rows * n),
                          product.out.data.first.advanced(covered_rows * n), all_rows - covered_rows));
  }
}

TEST_P(ScaledProducts, Rows) {
  for (const Scaling& scaling : kScalings) check_rows(scaling, in);
}

TEST_P(ScaledProducts, RowsOfNoShortAndLongSums) {
  for (const int64_t depth : {0, 16, 1168}) check_rows(kScalings[1], depth);
}

TEST_P(ScaledProducts, RowsKeepTheirBitsInAnyGroup) {
  const auto [x, w] = row_operands(kScalings[1], in);
  Problem product = row_product(x, w, DType::kFloat32);
  product.groups = table_of({200, 30, 0, 0, 0});
  compute(product);
  const Matrix in_batch = product.out.data.first;
  product.epilogue.zero_fill = true;
  for (const auto& [first, rows] : {std::pair(0, 1), std::pair(3, 7), std::pair(131, 40)}) {
    product.groups = table_of({first, rows, 0, 0, 0, 0});
    product.out.data.first = blank(all_rows, n, DType::kFloat32);
    compute(product);
    EXPECT_TRUE(same_bits(in_batch.advanced(first * n), product.out.data.first.advanced(first * n), rows))
        << rows;
    EXPECT_EQ(std::count(product.out.data.first.at<float>(0), product.out.data.first.at<float>(first), 0.0F),
              first * n);
  }
}

void ScaledProducts::check_groups(const Scaling& scaling) {
  // Each group is followed by a block that is no group's.
  auto* first_blocks = allocate<int32_t>(kGroups);
  int32_t blocks = 0;
  for (int32_t group = 0; group < kGroups; ++group) {
    first_blocks[group] = std::exchange(blocks, blocks + ceil_div(sizes[group], kScaleBlock) + 1);
  }
  const int32_t depth = blocks * kScaleBlock;
  const Lines x = operand(types.left, 1, in, depth, scaling.left);
  const Lines y = operand(types.right, 1, n, depth, scaling.right);
  std::vector<Sum> sums;
  for (int32_t group = 0; group < kGroups; ++group) {
    const int32_t begin = first_blocks[group] * kScaleBlock;
    const int32_t padded = round_up(sizes[group], kScaleBlock);
    for (const Matrix& codes : {x.values.first, y.values.first}) {
      for (int64_t line = 0; line < codes.rows; ++line) {
        std::memset(codes.at<uint8_t>(line, begin + sizes[group]), 0, padded - sizes[group]);
        std::memset(codes.at<uint8_t>(line, begin + padded), 0xFF, kScaleBlock);
      }
    }
    multiply(x, y, group, {0, static_cast<int32_t>(in)}, {begin, sizes[group]}, sums);
  }
  for (const Result& result : kResults) {
    SCOPED_TRACE(describe(scaling, result));
    const MatrixStack out = stack_of(filled(kGroups * in, n, result), !result.plain);
    const MatrixStack before{copy_of(out.first, kGroups * in * n), kGroups, out.stride};
    compute({.kind = Kind::kWgrad,
             .groups = groups,
             .a = {x.values.transposed(), x.scales},
             .b = {y.values.transposed(), y.scales},
             .out = {out},
             .epilogue = {.accumulate = result.accumulate},
             .first_blocks = first_blocks});
    for (int32_t group = 0; group < kGroups; ++group) {
      SCOPED_TRACE(group);
      const Matrix old = before[group];
      expect_sums(out[group], in, &sums[group * in * n],
                  [&](int64_t row, int64_t col) { return result.accumulate ? old.load_float(row, col) : 0; });
    }
  }
}

class ScaledWgrads : public ScaledProducts {};

TEST_P(ScaledWgrads, Groups) {
  for (const Scaling& scaling : kScalings) check_groups(scaling);
}

std::string name_case(const testing::TestParamInfo<Case>& info) {
  const auto [backend, types, shape] = info.param;
  return std::string(name_of(types.left)) + "_" + name_of(types.right) +
         (types.depth_contiguous ? "" : "_by_depth") + suffix_of(shape);
}

// Hopper has a kernel for each pair of types and each tile; the others tell few of them apart.
auto cases(Target backend, bool wgrad) {
  std::vector<Case> all{{backend, {kE4M3, kE5M2}, Shape::kOdd}, {backend, {kE5M2, kE4M3}, Shape::kNarrow}};
  const Types halves{DType::kBFloat16, DType::kBFloat16};
  const Types halves_by_depth{DType::kBFloat16, DType::kBFloat16, false};
  const auto add = [&](Types types, Shape shape) {
    if (!wgrad || (types.left != halves.left && types.depth_contiguous))
      all.emplace_back(backend, types, shape);
  };
  add({kE4M3, kE4M3, false}, Shape::kOdd);
  add(halves, Shape::kOdd);
  add(halves_by_depth, backend == Target::kCpu ? Shape::kOdd : Shape::kNarrow);
  if (backend == Target::kCpu) return testing::ValuesIn(all);
  for (const Types types : {Types{kE4M3, kE4M3}, halves}) add(types, Shape::kWide);
  if (backend == Target::kPortable) return testing::ValuesIn(all);
  for (const Types types : {Types{kE4M3, kE4M3}, Types{kE4M3, kE5M2}, Types{kE5M2, kE5M2}, halves}) {
    add(types, Shape::kNarrow);
  }
  for (const Types types : {Types{kE5M2, kE4M3}, Types{kE4M3, kE5M2}, Types{kE5M2, kE5M2}, halves_by_depth}) {
    add(types, Shape::kWide);
  }
  return testing::ValuesIn(all);
}

INSTANTIATE_TEST_SUITE_P(Cpu, ScaledProducts, cases(Target::kCpu, false), name_case);
INSTANTIATE_TEST_SUITE_P(Hopper, ScaledProducts, cases(Target::kHopper, false), name_case);
INSTANTIATE_TEST_SUITE_P(Portable, ScaledProducts, cases(Target::kPortable, false), name_case);
INSTANTIATE_TEST_SUITE_P(Cpu, ScaledWgrads, cases(Target::kCpu, true), name_case);
INSTANTIATE_TEST_SUITE_P(Hopper, ScaledWgrads, cases(Target::kHopper, true), name_case);
INSTANTIATE_TEST_SUITE_P(Portable, ScaledWgrads, cases(Target::kPortable, true), name_case);

}  // namespace
}  // namespace turnout::gemm
