#include "gemm/cpu/epilogues.h"

#include <span>
#include <vector>

namespace turnout::gemm::cpu {
namespace {

// The columns of a bias or pre-activation that go with a tile, as runs that lie side by side in a row of
// floats.
std::vector<Range> paired_columns(const Problem& product, Range cols) {
  if (product.epilogue.finish == Finish::kStore || !product.epilogue.activation.gated) return {cols};
  if (product.epilogue.activation.interleaved) return {{2 * cols.begin, 2 * cols.size}};
  return {cols, {product.output_width() + cols.begin, cols.size}};
}

// Calls body(run, its place in `values`).
template <typename Body>
void for_each_run(std::span<const Range> runs, float* values, Body body) {
  for (const Range run : runs) {
    body(run, values);
    values += run.size;
  }
}

template <typename T>
TURNOUT_CPU_CLONES void round_values(float* values, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) values[i] = round_to<T>(values[i]);
}

void round_row(DType dtype, float* values, int64_t count) {
  if (dtype != DType::kFloat32) dispatch_half(dtype, [&]<typename T>() { round_values<T>(values, count); });
}

// How a row of floats holds the gates and ups of `count` outputs. Loops vectorize only if this is a constant.
template <bool kGated, bool kInterleaved>
struct Pairing {
  static constexpr bool kHasUp = kGated;
  static int64_t gate(int64_t i) { return kInterleaved ? 2 * i : i; }
  static int64_t up(int64_t i, int64_t count) { return kInterleaved ? 2 * i + 1 : count + i; }
};

template <typename Body>
void dispatch_pairing(const Activation& activation, Body body) {
  dispatch_curve(activation.curve, [&]<Curve kCurve>() {
    if (!activation.gated) return body.template operator()<kCurve, Pairing<false, false>>();
    if (activation.interleaved) return body.template operator()<kCurve, Pairing<true, true>>();
    return body.template operator()<kCurve, Pairing<true, false>>();
  });
}

template <Curve kCurve, typename Pairs>
TURNOUT_HOST_DEVICE Activated activate_pair(Activation activation, const float* pairs, int64_t i,
                                            int64_t count) {
  activation.gated = Pairs::kHasUp;
  return activate<kCurve>(activation, pairs[Pairs::gate(i)],
                          Pairs::kHasUp ? pairs[Pairs::up(i, count)] : 0.0F);
}

template <Curve kCurve, typename Pairs>
TURNOUT_CPU_CLONES void activate_row(const Activation activation, const float* pairs, int64_t count,
                                     float* __restrict out) {
  for (int64_t i = 0; i < count; ++i)
    out[i] = activate_pair<kCurve, Pairs>(activation, pairs, i, count).value;
}

// Leaves s * G * a' in `grad_pairs`, s * a in `out` and G * a in `grads`.
template <Curve kCurve, typename Pairs>
TURNOUT_CPU_CLONES void differentiate_row(const Activation activation, const float* pairs, int64_t count,
                                          float weight, float* grads, float* grad_pairs, float* out) {
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) {
    const Activated result = activate_pair<kCurve, Pairs>(activation, pairs, i, count);
    const float scaled = weight * grads[i];
    grad_pairs[Pairs::gate(i)] = scaled * result.by_gate;
    if constexpr (Pairs::kHasUp) grad_pairs[Pairs::up(i, count)] = scaled * result.by_up;
    out[i] = weight * result.value;
    grads[i] *= result.value;
  }
}

TURNOUT_CPU_CLONES float total(const float* values, int64_t count) {
  float sum = 0.0F;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += values[i];
  return sum;
}

class RowFinisher {
 public:
  RowFinisher(const Problem& product, const Tile& tile)
      : product_(product),
        group_(tile.span.group),
        cols_(tile.cols),
        runs_(paired_columns(product, tile.cols)) {
    thread_local Buffer buffer;
    const Matrix rows = buffer.matrix(4, 2 * cols_.size);
    pairs_ = rows.at<float>(0);
    grad_pairs_ = rows.at<float>(1);
    out_ = rows.at<float>(2);
    loaded_ = rows.at<float>(3);
  }

  // The tile's part of a row of p, valid until the next call.
  float* load(const Matrix& accumulators, int64_t row) const {
    for_each_run(sum_runs(), loaded_,
                 [&](Range run, float* part) { load_row(accumulators, row, run, part); });
    return loaded_;
  }

  void finish(int64_t row, float* accumulators) const {
    if (product_.epilogue.bias) add_bias(accumulators);
    if (product_.weighs_results()) weigh(row, accumulators);
    if (product_.epilogue.finish == Finish::kActivate) {
      activate(row, accumulators);
    } else if (product_.epilogue.finish == Finish::kActivateGrad) {
      differentiate(row, accumulators);
    } else if (product_.out.matrix().dtype != DType::kFloat32 ||
               accumulators != product_.out.matrix().at<float>(row, cols_.begin)) {
      store_row(accumulators, product_.out.matrix(), row, cols_);
    }
  }

 private:
  // The tile's columns of p.
  std::span<const Range> sum_runs() const {
    return product_.multiplies_pairs() ? std::span(runs_) : std::span(&cols_, 1);
  }

  void add_bias(float* accumulators) const {
    for_each_run(runs_, accumulators,
                 [&](Range run, float* part) { add_row(product_.epilogue.bias, group_, run, 1.0F, part); });
  }

  void weigh(int64_t row, float* accumulators) const {
    round_row(product_.a.dtype(), accumulators, cols_.size);
    const float weight = product_.slots.weight(row);
    for (int64_t i = 0; i < cols_.size; ++i) accumulators[i] = weight * accumulators[i] + 0.0F;
  }

  void activate(int64_t row, float* accumulators) const {
    for_each_run(runs_, accumulators, [&](Range run, float* part) {
      round_row(product_.a.dtype(), part, run.size);
      if (product_.epilogue.preactivation) store_row(part, product_.epilogue.preactivation, row, run);
    });
    dispatch_pairing(product_.epilogue.activation, [&]<Curve kCurve, typename Pairs>() {
      activate_row<kCurve, Pairs>(product_.epilogue.activation, accumulators, cols_.size, out_);
    });
    store_row(out_, product_.out.matrix(), row, cols_);
  }

  void differentiate(int64_t row, float* accumulators) const {
    round_row(product_.a.dtype(), accumulators, cols_.size);
    for_each_run(runs_, pairs_,
                 [&](Range run, float* part) { load_row(product_.epilogue.preactivation, row, run, part); });
    dispatch_pairing(product_.epilogue.activation, [&]<Curve kCurve, typename Pairs>() {
      differentiate_row<kCurve, Pairs>(product_.epilogue.activation, pairs_, cols_.size,
                                       product_.slots.weight(row), accumulators, grad_pairs_, out_);
    });
    for_each_run(runs_, grad_pairs_, [&](Range run, float* part) {
      store_row(part, product_.epilogue.grad_preactivation, row, run);
    });
    if (product_.out.matrix()) store_row(out_, product_.out.matrix(), row, cols_);
    if (product_.epilogue.dots != nullptr) store_dots(row, accumulators);
  }

  void store_dots(int64_t row, const float* terms) const {
    float* dot = product_.epilogue.dots + row * ceil_div<int64_t>(product_.output_width(), kDotColumns) +
                 cols_.begin / kDotColumns;
    for (int64_t col = 0; col < cols_.size; col += kDotColumns) {
      *dot++ = total(terms + col, min_of<int64_t>(kDotColumns, cols_.size - col));
    }
  }

  const Problem& product_;
  int32_t group_;
  Range cols_;
  std::vector<Range> runs_;
  float* pairs_;
  float* grad_pairs_;
  float* out_;
  float* loaded_;
};

}  // namespace

void apply_factors(const Problem& product, const Tile& tile, const Matrix& accumulators) {
  if (!product.b.scales) return;
  std::vector<float> factors;
  for (const Range run :
       product.multiplies_pairs() ? paired_columns(product, tile.cols) : std::vector{tile.cols}) {
    for (int64_t col = run.begin; col < run.end(); ++col)
      factors.push_back(column_factor(product, tile.span.group, col));
  }
  for (int64_t i = 0; i < tile.rows.size; ++i)
    scale_row(factors.data(), std::ssize(factors), accumulators.at<float>(i));
}

void finish_tile(const Problem& product, const Tile& tile, const Matrix& accumulators) {
  const RowFinisher finisher(product, tile);
  for (int64_t i = 0; i < tile.rows.size; ++i)
    finisher.finish(tile.rows.begin + i, accumulators.at<float>(i));
}

void finish_stored_tile(const Problem& product, const Tile& tile) {
  const RowFinisher finisher(product, tile);
  for (int64_t row = tile.rows.begin; row < tile.rows.end(); ++row)
    finisher.finish(row, finisher.load(product.a.matrix(), row));
}

}  // namespace turnout::gemm::cpu
