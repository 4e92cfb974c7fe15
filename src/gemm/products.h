// The grouped products that every backend computes. Sums are float32 and rounded once.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "core/queue.h"
#include "gemm/activation.h"
#include "gemm/groups.h"

namespace turnout::gemm {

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

// What becomes of the row p = factors[g] * (x[r] w[g]) + bias[g], of n columns (2n if the activation is gated
// and applied).
// T is the type of x, and of every matrix below except where noted.
enum class Epilogue : uint8_t {
  // out = p, in any float type. A second weight continues the first along `in`.
  kStore,
  // h = p rounded to T; preactivation = h, if given; out = activation(h).
  // A second weight holds the up columns of an activation that is gated and not interleaved.
  kActivate,
  // With G = p rounded to T, a = activation(preactivation) and s = slots.weight(r):
  // grad_preactivation = s * G * a'; out = s * a, if given; and dots[r][i] = the sum of G * a over the i-th
  // run of kDotColumns columns, if given. There is no bias and no second weight.
  kActivateGrad,
};

inline constexpr int kDotColumns = 128;

// One output row for each row of a group: the forward pass and the input gradient.
struct RowProduct {
  GroupTable groups;
  Matrix x;             // [rows, in], or [tokens, in] if gathered
  bool gather = false;  // row r reads x[slots.token(r)]
  RowSlots slots;
  MatrixStack w;           // [groups, in, out]
  MatrixStack second_w;    // optional, of w's shape
  Matrix factors;          // optional float32 [groups, runs], for equal runs of the columns of p
  Matrix bias;             // optional [groups, columns of p], any float type
  Matrix out;              // [rows, n]
  bool zero_fill = false;  // kStore only: rows outside the groups become zero instead of staying unwritten
  bool batch_invariant = false;  // a row's bits must not depend on the other rows, or on their number

  Epilogue epilogue = Epilogue::kStore;
  Activation activation;
  Matrix preactivation;       // [rows, n or 2n]
  Matrix grad_preactivation;  // [rows, n or 2n]
  float* dots = nullptr;      // [rows, ceil(n / kDotColumns)]
};

// A product that activates, and one over the same groups that multiplies its `out` and stores. The results
// are those of running them in turn, but a backend may overlap them.
struct RowProductChain {
  RowProduct first;
  RowProduct second;
};

// One matrix for each group, summed over its rows: out[g] = factors[g] * (x[rows of g]^T y[rows of g]).
struct GroupProduct {
  GroupTable groups;
  Matrix x;             // [rows, in], or [tokens, in] if gathered
  bool gather = false;  // row r reads x[slots.token(r)]
  RowSlots slots;
  Matrix y;                 // [rows, out], of x's type
  Matrix factors;           // optional float32 [groups, 1]; an empty group's is not used
  MatrixStack out;          // [groups, in, out], any float type
  bool accumulate = false;  // adds to a float32 `out`
};

// out[g] = the sum of slots.weight(r) * y[r] over the rows of g: a bias gradient.
struct GroupSum {
  GroupTable groups;
  Matrix y;             // [rows, out], or [tokens, out] if gathered
  bool gather = false;  // row r reads y[slots.token(r)]
  RowSlots slots;
  Matrix out;  // [groups, out], any float type
};

// Any dimension may be zero.
void run(const Queue& queue, const RowProduct& product);
void run(const Queue& queue, const RowProductChain& chain);
void run(const Queue& queue, const GroupProduct& product);
void run(const Queue& queue, const GroupSum& sum);

}  // namespace turnout::gemm
