// The grouped products against plain float64 loops, on each backend that this machine has.
#include <array>
#include <tuple>
#include <utility>

#include "product_fixture.h"

namespace turnout::gemm {
namespace {

constexpr int kChoices = 3;

double dot(const Matrix& a, int64_t row, const Matrix& b, int64_t col) {
  double sum = 0;
  for (int64_t i = 0; i < b.rows; ++i) sum += double{a.load_float(row, i)} * b.load_float(i, col);
  return sum;
}

// The activation, written apart from the library's.
double activated(const Activation& activation, double gate, double up) {
  const double limit = activation.limit;
  gate = std::min(gate, limit);
  double value = std::pow(std::max(gate, 0.0), activation.curve == Curve::kRelu ? 1 : 2);
  if (activation.curve == Curve::kSwish) value = gate / (1 + std::exp(-activation.alpha * gate));
  if (activation.curve == Curve::kGeluTanh)
    value = gate * (1 + std::tanh(std::sqrt(2 / M_PI) * (gate + 0.044715 * gate * gate * gate))) / 2;
  if (activation.curve == Curve::kGelu) value = gate * std::erfc(-gate / std::sqrt(2.0)) / 2;
  return activation.gated ? value * (std::clamp(up, -limit, limit) + activation.up_shift) : value;
}

const std::vector<Activation> kTried{{.is_plain = true},
                                     {.interleaved = true, .alpha = 1.702F, .limit = 1.3F, .up_shift = 1},
                                     {.curve = Curve::kGelu},
                                     {.curve = Curve::kRelu, .gated = false},
                                     {.curve = Curve::kReluSquared, .gated = false},
                                     {.curve = Curve::kGeluTanh}};

// The backend, the type, whether weights are stored transposed, and the shape.
using Case = std::tuple<Target, DType, bool, Shape>;

enum class Variant : uint8_t {
  kPlain,
  kFactors,
  kOwnPass,  // the product only stores, and a kEpilogue follows
};

class Products : public ProductTest, public testing::WithParamInterface<Case> {
 protected:
  Products() : ProductTest(std::get<0>(GetParam()), std::get<3>(GetParam())) {}

  void SetUp() override {
    ProductTest::SetUp();
    if (IsSkipped()) return;
    auto* order = allocate<int32_t>(all_rows);
    std::iota(order, order + all_rows, 0);
    std::shuffle(order, order + all_rows, generator);
    slots = {order, kChoices, random(tokens, kChoices, DType::kBFloat16)};
  }

  MatrixStack weights(int64_t rows, int64_t cols, DType type) {
    const float scale = 1 / std::sqrt(static_cast<float>(rows));
    return stack_of(random(kGroups * rows, cols, type, scale), std::get<2>(GetParam()));
  }

  // The empty group's are NaN.
  Scales random_factors(int64_t runs, int64_t width) {
    const Matrix factors = random_scales(kGroups, runs);
    std::fill_n(factors.at<float>(1), runs, NAN);
    return {{{factors.data, runs, 1, 1, 0}, kGroups, runs}, static_cast<int32_t>(width / runs), kUnbounded};
  }

  double factor(const Problem& product, int64_t row, int64_t col, int64_t width) const {
    if (!product.b.scales) return 1;
    const Matrix factors = product.b.scales.values[group_of(row)];
    return factors.load_float(col * factors.rows / width);
  }

  // The product into `stored`, and then its epilogue with no operands.
  void compute_in_two_passes(const Problem& product, const Matrix& stored) {
    Problem storing = product;
    storing.slots.weights = {};
    storing.epilogue = {.bias = product.epilogue.bias};
    storing.out = Operand::rows(stored);
    compute(storing);
    Problem pass{.kind = Kind::kEpilogue,
                 .groups = groups,
                 .slots = slots,
                 .a = storing.out,
                 .out = product.out,
                 .epilogue = product.epilogue};
    pass.epilogue.bias = {};
    compute(pass);
  }

  void expect_other_rows_unwritten(const Matrix& matrix) {
    const int64_t rows = all_rows - covered_rows;
    EXPECT_TRUE(
        same_bits(matrix.advanced(covered_rows * matrix.cols), blank(rows, matrix.cols, matrix.dtype), rows));
  }

  // Every element of the first `rows` is within a few roundings to `type`, of itself or of `typical`.
  static void expect_close(const char* name, const Matrix& got, int64_t rows, DType type,
                           const Reference& want, double typical = 1) {
    const double tolerance = type == DType::kFloat32 ? 1e-5 : type == DType::kFloat16 ? 0x1p-9 : 0x1p-6;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < got.cols; ++col) {
        const double value = want(row, col);
        ASSERT_NEAR(got.load_float(row, col), value, tolerance * (std::abs(value) + typical))
            << name << " at " << row << ", " << col;
      }
    }
  }

  void check_store(int64_t runs);
  void check_activation(const Activation& activation, Variant variant, bool separate_up = false);
  void check_gradient(const Activation& activation, Variant variant);
  void check_wgrad(const Scales& factors, bool gather, DType result);

  const DType dtype = std::get<1>(GetParam());
  const int64_t tokens = ceil_div(all_rows, kChoices);
  const int64_t in = std::array{40, 21, 136}[static_cast<int>(shape)];
  const int64_t n = std::array{200, 133, 264}[static_cast<int>(shape)];
  RowSlots slots;
};

void Products::check_store(int64_t runs) {
  const Problem product{.kind = Kind::kDgrad,
                        .groups = groups,
                        .slots = slots,
                        .a = Operand::rows(random(tokens, 2 * in, dtype), true),
                        .b = {weights(in, n, dtype), runs > 0 ? random_factors(runs, n) : Scales{}},
                        .second = {.b = {weights(in, n, dtype)}},
                        .out = Operand::rows(blank(all_rows, n, dtype)),
                        .epilogue = {.bias = random(kGroups, n, DType::kFloat16)}};
  compute(product);
  expect_close("out", product.out.data.first, covered_rows, dtype, [&](int64_t row, int64_t col) {
    const int group = group_of(row);
    return factor(product, row, col, n) *
               (dot(product.a.matrix(), slots.token(row), product.b.data[group], col) +
                dot(product.a.matrix().columns(in, in), slots.token(row), product.second.b.data[group],
                    col)) +
           product.epilogue.bias.load_float(group, col);
  });
  expect_other_rows_unwritten(product.out.data.first);
}

TEST_P(Products, StoreGathersAndContinuesWithASecondWeight) { check_store(0); }

TEST_P(Products, AdapterEntersAfterTheFactorsAndBeforeTheActivation) {
  for (const auto& [rank, paired] : {std::pair{kRankStep, false}, {5 * kRankStep, true}}) {
    const Matrix h = blank(all_rows, 2 * n, dtype);
    const int64_t pitch = round_up<int64_t>(2 * n, 8);
    const Problem product{
        .groups = groups,
        .slots = slots,
        .a = Operand::rows(random(tokens, in, dtype), true),
        .b = {weights(in, paired ? n : 2 * n, dtype), random_factors(2, 2 * n)},
        .second = {.b = {paired ? weights(in, n, dtype) : MatrixStack{}}},
        .adapter = {Operand::rows(random(all_rows, rank, dtype)),
                    {stack_of(random(int64_t{kGroups} * rank, pitch, dtype, 0.1F), false).columns(0, 2 * n)}},
        .out = Operand::rows(blank(all_rows, n, dtype)),
        .epilogue = {.finish = Finish::kActivate, .preactivation = h}};
    compute(product);
    expect_close("preactivation", h, covered_rows, dtype, [&](int64_t row, int64_t col) {
      const bool second = product.second.b && col >= n;
      const Matrix w = (second ? product.second.b : product.b).data[group_of(row)];
      return factor(product, row, col, 2 * n) *
                 dot(product.a.matrix(), slots.token(row), w, second ? col - n : col) +
             dot(product.adapter.a.matrix(), row, product.adapter.b.data[group_of(row)], col);
    });
  }
}

TEST_P(Products, StoreWeighsItsRows) {
  for (const bool own_pass : {false, true}) {
    const Problem product{.groups = groups,
                          .slots = slots,
                          .a = Operand::rows(random(all_rows, in, dtype)),
                          .b = {weights(in, n, dtype)},
                          .out = Operand::rows(blank(all_rows, n, dtype)),
                          .epilogue = {.bias = random(kGroups, n, dtype)}};
    own_pass ? compute_in_two_passes(product, product.out.matrix()) : compute(product);
    expect_close("out", product.out.matrix(), covered_rows, dtype, [&](int64_t row, int64_t col) {
      return slots.weight(row) * (dot(product.a.matrix(), row, product.b.data[group_of(row)], col) +
                                  product.epilogue.bias.load_float(group_of(row), col));
    });
    expect_other_rows_unwritten(product.out.matrix());
  }
}

TEST_P(Products, StoreWithFactors) {
  for (const int64_t runs : {int64_t{1}, int64_t{n % 2 == 0 ? 2 : 7}, n}) check_store(runs);
}

void Products::check_activation(const Activation& activation, Variant variant, bool separate_up) {
  const int64_t width = activation.gated ? 2 * n : n;
  Problem product{.groups = groups,
                  .slots = slots,
                  .a = Operand::rows(random(tokens, in, dtype), true),
                  .b = {weights(in, separate_up ? n : width, dtype),
                        variant == Variant::kFactors ? random_factors(width / n, width) : Scales{}},
                  .second = {.b = {separate_up ? weights(in, n, dtype) : MatrixStack{}}},
                  .out = Operand::rows(blank(all_rows, n, dtype)),
                  .epilogue = {.finish = Finish::kActivate,
                               .bias = random(kGroups, width, dtype),
                               .activation = activation,
                               .preactivation = blank(all_rows, width, dtype)}};
  const Matrix h = product.epilogue.preactivation;
  variant == Variant::kOwnPass ? compute_in_two_passes(product, h) : compute(product);
  expect_close("preactivation", h, covered_rows, dtype, [&](int64_t row, int64_t col) {
    const bool second = separate_up && col >= n;
    const Matrix w = (second ? product.second.b.data : product.b.data)[group_of(row)];
    return factor(product, row, col, width) *
               dot(product.a.matrix(), slots.token(row), w, second ? col - n : col) +
           product.epilogue.bias.load_float(group_of(row), col);
  });
  expect_close("out", product.out.data.first, covered_rows, dtype, [&](int64_t row, int64_t col) {
    return activated(activation, h.load_float(row, activation.gate_column(col)),
                     activation.gated ? h.load_float(row, activation.up_column(col, n)) : 0);
  });
  expect_other_rows_unwritten(product.out.data.first);

  const Matrix kept = std::exchange(product.out.data.first, blank(all_rows, n, dtype));
  if (variant == Variant::kOwnPass) {
    product.epilogue.preactivation = blank(all_rows, width, dtype);
    compute_in_two_passes(product, blank(all_rows, width, dtype));
    EXPECT_TRUE(same_bits(h, product.epilogue.preactivation, all_rows));
  } else {
    product.epilogue.preactivation = {};
    compute(product);
  }
  EXPECT_TRUE(same_bits(kept, product.out.data.first, all_rows));
}

TEST_P(Products, Activate) {
  for (const Activation& activation : kTried) check_activation(activation, Variant::kPlain);
  check_activation({}, Variant::kPlain, true);
}

TEST_P(Products, ActivateWithFactors) {
  for (const int index : {0, 1, 3}) check_activation(kTried[index], Variant::kFactors);
  check_activation({}, Variant::kFactors, true);
}

TEST_P(Products, ActivateInItsOwnPass) {
  for (const int index : {0, 1, 3}) check_activation(kTried[index], Variant::kOwnPass);
}

void Products::check_gradient(const Activation& activation, Variant variant) {
  const int64_t width = activation.gated ? 2 * n : n;
  const Matrix dots = blank(all_rows, ceil_div<int64_t>(n, kDotColumns), DType::kFloat32);
  const Problem product{
      .kind = Kind::kDgrad,
      .groups = groups,
      .slots = slots,
      .a = Operand::rows(random(tokens, in, dtype), true),
      .b = {weights(in, n, dtype), variant == Variant::kFactors ? random_factors(1, n) : Scales{}},
      .out = Operand::rows(blank(all_rows, n, dtype)),
      .epilogue = {.finish = Finish::kActivateGrad,
                   .activation = activation,
                   .preactivation = random(all_rows, width, dtype),
                   .grad_preactivation = blank(all_rows, width, dtype),
                   .dots = dots.at<float>(0)}};
  variant == Variant::kOwnPass ? compute_in_two_passes(product, blank(all_rows, n, dtype)) : compute(product);
  for (const Matrix& result : {product.out.data.first, product.epilogue.grad_preactivation, dots})
    expect_other_rows_unwritten(result);
  const auto grad = [&](int64_t row, int64_t col) {
    return factor(product, row, col, n) *
           dot(product.a.matrix(), slots.token(row), product.b.data[group_of(row)], col);
  };
  const auto value = [&](int64_t row, int64_t col, double gate_step = 0, double up_step = 0) {
    const Matrix& h = product.epilogue.preactivation;
    return activated(activation, h.load_float(row, activation.gate_column(col)) + gate_step,
                     activation.gated ? h.load_float(row, activation.up_column(col, n)) + up_step : 0);
  };
  expect_close("out", product.out.data.first, covered_rows, dtype,
               [&](int64_t row, int64_t col) { return slots.weight(row) * value(row, col); });
  expect_close("gradient", product.epilogue.grad_preactivation, covered_rows, dtype,
               [&](int64_t row, int64_t pair) {
                 constexpr double kStep = 1e-8;
                 const int64_t col = activation.interleaved ? pair / 2 : pair % n;
                 const bool is_gate = pair == activation.gate_column(col);
                 const double below = value(row, col, is_gate ? -kStep : 0, is_gate ? 0 : -kStep);
                 return slots.weight(row) * grad(row, col) * (value(row, col) - below) / kStep;
               });
  const auto run_of_terms = [&](int64_t row, int64_t run) {
    double sum = 0;
    for (int64_t col = run * kDotColumns; col < std::min(n, (run + 1) * kDotColumns); ++col) {
      sum += grad(row, col) * value(row, col);
    }
    return sum;
  };
  expect_close("dots", dots, covered_rows, dtype, run_of_terms, std::sqrt(kDotColumns));
}

TEST_P(Products, ActivateGrad) {
  for (const Activation& activation : kTried) check_gradient(activation, Variant::kPlain);
}

TEST_P(Products, ActivateGradWithFactors) { check_gradient({}, Variant::kFactors); }

TEST_P(Products, ActivateGradInItsOwnPass) {
  for (const int index : {0, 1, 3}) check_gradient(kTried[index], Variant::kOwnPass);
}

TEST_P(Products, OwnPassLeavesGapsBetweenGroups) {
  Problem product{.kind = Kind::kEpilogue,
                  .groups = groups,
                  .a = Operand::rows(random(all_rows, 2 * n, dtype)),
                  .out = Operand::rows(blank(all_rows, n, dtype)),
                  .epilogue = {.finish = Finish::kActivate}};
  compute(product);
  const Matrix want = std::exchange(product.out.data.first, blank(all_rows, n, dtype));
  GroupSpan& largest = groups.spans[0];
  largest.rows -= 9;
  std::memset(want.advanced((largest.begin + largest.rows) * n).data, 0xFF, 9 * n * size_of(dtype));
  compute(product);
  EXPECT_TRUE(same_bits(want, product.out.data.first, all_rows));
}

TEST_P(Products, BatchInvariantRowsKeepTheirBits) {
  Problem product{.groups = table_of({200, 30, 0, 0, 0}),
                  .a = Operand::rows(random(all_rows, 8 * in, dtype)),
                  .b = {weights(8 * in, 2 * n, dtype)},
                  .out = Operand::rows(blank(all_rows, n, dtype)),
                  .epilogue = {.finish = Finish::kActivate},
                  .batch_invariant = true};
  compute(product);
  const Matrix in_batch = product.out.data.first;
  for (const int32_t rows : {1, 7, 40}) {
    product.groups = table_of({rows, 0, 0, 0, 0});
    product.out.data.first = blank(all_rows, n, dtype);
    compute(product);
    EXPECT_TRUE(same_bits(in_batch, product.out.data.first, rows)) << rows;
  }
}

void Products::check_wgrad(const Scales& factors, bool gather, DType result) {
  Problem product{.kind = Kind::kWgrad,
                  .groups = groups,
                  .slots = slots,
                  .a = Operand::rows(random(gather ? tokens : all_rows, n, dtype), gather),
                  .b = {{random(all_rows, in, dtype), 1, 0}, factors},
                  .out = {weights(n, in, result)}};
  for (int times = 1; times <= (result == DType::kFloat32 ? 2 : 1); ++times) {
    product.epilogue.accumulate = times == 2;
    compute(product);
    for (int group = 0, begin = 0; group < kGroups; begin += sizes[group++]) {
      const auto want = [&](int64_t i, int64_t j) {
        double sum = 0;
        for (int row = begin; row < begin + sizes[group]; ++row) {
          sum += double{product.a.matrix().load_float(gather ? slots.token(row) : row, i)} *
                 product.b.matrix().load_float(row, j);
        }
        return times * sum * (factors && sizes[group] > 0 ? *factors.at(group, 0, 0) : 1);
      };
      expect_close("out", product.out.data[group], n, result, want, std::sqrt(sizes[group]));
    }
  }
}

TEST_P(Products, WgradGathersAndAccumulates) { check_wgrad({}, true, DType::kFloat32); }

TEST_P(Products, WgradWithFactors) {
  check_wgrad(random_factors(1, in), true, DType::kFloat32);
  check_wgrad(random_factors(1, in), false, dtype);
}

TEST_P(Products, BgradGathersAndWeights) {
  const Problem sum{.kind = Kind::kBgrad,
                    .groups = groups,
                    .slots = slots,
                    .a = Operand::rows(random(tokens, 3 * n, dtype), true),
                    .out = Operand::rows(blank(kGroups, 3 * n, DType::kFloat32))};
  compute(sum);
  expect_close("out", sum.out.matrix(), kGroups, DType::kFloat32, [&](int64_t group, int64_t col) {
    double total = 0;
    for (int row = 0; row < covered_rows; ++row) {
      if (group_of(row) == group)
        total += double{slots.weight(row)} * sum.a.matrix().load_float(slots.token(row), col);
    }
    return total;
  });
}

std::string name_case(const testing::TestParamInfo<Case>& info) {
  const auto [backend, dtype, transposed, shape] = info.param;
  return std::string(name_of(dtype)) + (transposed ? "_transposed" : "") + suffix_of(shape);
}

auto cases(Target backend) {
  std::vector<Case> all;
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    for (const bool transposed : {false, true}) {
      for (const Shape shape : {Shape::kNarrow, Shape::kOdd})
        all.emplace_back(backend, dtype, transposed, shape);
    }
  }
  if (backend != Target::kCpu) all.emplace_back(backend, DType::kBFloat16, true, Shape::kWide);
  if (backend == Target::kHopper) all.emplace_back(backend, DType::kBFloat16, false, Shape::kWide);
  return testing::ValuesIn(all);
}

INSTANTIATE_TEST_SUITE_P(Cpu, Products, cases(Target::kCpu), name_case);
INSTANTIATE_TEST_SUITE_P(Hopper, Products, cases(Target::kHopper), name_case);
INSTANTIATE_TEST_SUITE_P(Portable, Products, cases(Target::kPortable), name_case);

}  // namespace
}  // namespace turnout::gemm
