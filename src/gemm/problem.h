// What a grouped product is. Every backend, and the fallback, takes this one description.
//
// A *line* of an operand is what one row or column of the result reads of it, and *depth* runs along the sum.
// Accumulators are float32, and are rounded once. Any dimension may be zero.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "gemm/activation.h"
#include "gemm/groups.h"
#include "quant/layout.h"

namespace turnout::gemm {

enum class Kind : uint8_t {
  kFprop,     // p[r] = a[r] b[g] for each row r of group g, where b is [groups, in, out]
  kDgrad,     // the same, where a is a gradient and b the transposed weights
  kWgrad,     // p[g] = a[rows of g]^T b[rows of g]
  kBgrad,     // p[g] = the sum of slots.weight(r) * a[r] over the rows of g: a bias gradient, [groups, out]
  kEpilogue,  // p = a, which an earlier product stored; it may be the pre-activations of kActivate
};

// Sorted row r is choice order[r] % k of token order[r] / k. It is read only for rows inside a group.
struct RowSlots {
  const int32_t* order = nullptr;
  int32_t k = 1;
  Matrix weights;  // optional [tokens, k]

  TURNOUT_HOST_DEVICE int32_t token(int64_t row) const { return order[row] / k; }
  TURNOUT_HOST_DEVICE float weight(int64_t row) const {
    return weights ? weights.load_float(order[row] / k, order[row] % k) : 1.0F;
  }
};

inline constexpr int kScaleBlock = 128;
inline constexpr int32_t kUnbounded = INT32_MAX;

// Float32 scales, each for a run of lines and a run of depth. A stride of 0 repeats one. Each run of terms
// that share their scales is summed by itself, scaled and added to the total. The lines of sorted rows count
// from the start of their buffer, and so does a wgrad's depth. An empty group's scales are not used.
struct Scales {
  MatrixStack values;  // [groups, runs of lines, runs of depth]
  int32_t line_run = 1;
  int32_t depth_run = kScaleBlock;  // with kUnbounded they are *factors*, for the epilogue to apply

  TURNOUT_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(values); }
  TURNOUT_HOST_DEVICE const float* at(int32_t group, int32_t line, int32_t depth) const {
    return values.first.at<float>(line / line_run, depth / depth_run) + group * values.stride;
  }
};

// What a product reads or writes: the weights of all groups, or one matrix of rows.
struct Operand {
  MatrixStack data;  // floats, or FP8 codes
  Scales scales;     // optional
  // Or else codes with whatever their format keeps beside them, as they lie: a part for each group of
  // weights, and splits of rows. `data` then has only their shape and the type that they stand for. For the
  // host alone.
  const quant::QuantizedTensor* quantized = nullptr;
  bool transposed = false;  // a part is the transpose of a matrix of `data`
  bool columnwise = false;  // the column-wise copy is read
  bool gathered = false;    // it has a row for each token, and sorted row r reads row slots.token(r)

  static Operand rows(const Matrix& matrix, bool gathered = false) {
    return {.data = {matrix, 1, 0}, .gathered = gathered};
  }
  TURNOUT_HOST_DEVICE explicit operator bool() const { return data || quantized != nullptr; }
  TURNOUT_HOST_DEVICE const Matrix& matrix() const { return data.first; }
  TURNOUT_HOST_DEVICE DType dtype() const { return data.first.dtype; }
};

// The up weight of a (gate, up) pair, of the gate's shape. In an fprop it gives the second half of p's
// columns, and in a dgrad it multiplies the second half of `a`.
struct SecondWeight {
  Operand b;
};

inline constexpr int kRankStep = 16;

// A further term a[r] b[g] of an fprop or a dgrad, as a low-rank adapter gives. It is added to all of p after
// every scale and factor of the product, and before the bias. Both operands are plain values of the type of
// the product's rows, in contiguous rows that start on multiples of 16 bytes. The rank is a positive multiple
// of kRankStep.
struct Segment {
  Operand a;  // sorted rows [rows, rank]; those outside the groups may hold anything
  Operand b;  // [groups, rank, columns of p], in the order of the bias's columns

  TURNOUT_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(b); }
  TURNOUT_HOST_DEVICE int32_t rank() const { return static_cast<int32_t>(b.matrix().rows); }
};

// What becomes of a row of p + bias[g], of n columns (2n if the activation is gated and applied). T is the
// type of the pre-activations, and of every matrix here except where noted. The activations also have forms
// with 8-bit results, which quantizing_epilogue.h describes.
enum class Finish : uint8_t {
  // out = p, in any float type. If the slots of an fprop have weights, out = slots.weight(r) * (p rounded to
  // T).
  kStore,
  kActivate,  // h = p rounded to T; preactivation = h, if given; out = activation(h)
  // With G = p rounded to T, a = activation(preactivation) and s = slots.weight(r):
  // grad_preactivation = s * G * a'; out = s * a, if given; and dots[r][i] = the sum of G * a over the i-th
  // run of kDotColumns columns, if given. There is no bias.
  kActivateGrad,
};

inline constexpr int kDotColumns = 128;

// A wgrad and a bgrad only store.
struct Epilogue {
  Finish finish = Finish::kStore;
  Matrix bias;              // optional [groups, columns of p], any float type
  bool zero_fill = false;   // kStore: rows outside the groups become zero instead of staying unwritten
  bool accumulate = false;  // kStore, in a wgrad or with scales along the sum: adds to a float32 `out`
  Activation activation;
  Matrix preactivation;       // [rows, n or 2n]
  Matrix grad_preactivation;  // [rows, n or 2n]
  float* dots = nullptr;      // [rows, ceil(n / kDotColumns)]
};

struct Problem {
  Kind kind = Kind::kFprop;
  GroupTable groups;
  RowSlots slots;
  Operand a;
  Operand b;
  SecondWeight second;  // optional
  Segment adapter;      // optional
  Operand out;          // [rows, n], or a wgrad's [groups, in, out]
  // Optional: a wgrad's result for the last columns of b. `out`, for the first ones, may then be left out.
  Operand last_out;
  Epilogue epilogue;
  // For a wgrad of FP8 codes, whose rows are contiguous: group g's start at kScaleBlock * first_blocks[g] and
  // are followed by zeros up to a multiple of kScaleBlock. Trusted to keep each group within the buffers.
  const int32_t* first_blocks = nullptr;
  bool batch_invariant = false;  // a row's bits must not depend on the other rows, or on their number
  bool by_recipe = false;        // a recipe quantized the operands
  bool allow_tf32 = false;
  bool rounds_rows = false;  // a is first rounded as "fp8_block" rounds activations; only beside such weights
  // Optional: an fprop over the same groups that multiplies this one's `out` and stores. The results are
  // those of running them in turn, but a backend may overlap them.
  const Problem* next = nullptr;

  // The n above.
  TURNOUT_HOST_DEVICE int64_t output_width() const {
    if (epilogue.finish != Finish::kActivateGrad) return out.matrix().cols;
    return epilogue.grad_preactivation.cols >> (epilogue.activation.gated ? 1 : 0);
  }
  // Whether each output column comes from two columns of p, a gate and an up.
  TURNOUT_HOST_DEVICE bool multiplies_pairs() const {
    return epilogue.finish == Finish::kActivate && epilogue.activation.gated;
  }
  TURNOUT_HOST_DEVICE int64_t product_width() const { return output_width() * (multiplies_pairs() ? 2 : 1); }
  // Whether the second weight continues the sum, rather than giving the ups.
  TURNOUT_HOST_DEVICE bool adds_second() const { return second.b && kind == Kind::kDgrad; }

  TURNOUT_HOST_DEVICE bool weighs_results() const {
    return (kind == Kind::kFprop || kind == Kind::kEpilogue) && epilogue.finish == Finish::kStore &&
           slots.weights;
  }
  bool only_stores() const { return epilogue.finish == Finish::kStore && !weighs_results(); }

  // The T above.
  DType activation_type() const {
    return epilogue.finish == Finish::kActivateGrad ? epilogue.grad_preactivation.dtype : out.dtype();
  }
  bool has_quantized_operand() const { return a.quantized != nullptr || b.quantized != nullptr; }
  // Whether scales enter the main loop, which then needs a second set of accumulators.
  bool scales_steps() const {
    return size_of(a.dtype()) == 1 || a.scales || (b.scales && b.scales.depth_run != kUnbounded);
  }
};

}  // namespace turnout::gemm
