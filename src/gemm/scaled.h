// Grouped products whose operands carry float32 scales that change along the sum, as FP8's blocks do. Each
// run of terms that shares its scales is summed by itself, scaled, and added to a float32 total.
#pragma once

#include <cstdint>

#include "gemm/products.h"

namespace turnout::gemm {

inline constexpr int kScaleBlock = 128;

// The scales of an operand. A *line* is a row of the left operand or a column of the right one, and *depth*
// runs along the sum. A stride of 0 repeats a scale, and without values every scale is 1.
struct Scales {
  MatrixStack values;  // float32 [groups, runs of lines, runs of depth]
  int32_t line_run = 1;
  int32_t depth_run = kScaleBlock;

  TURNOUT_HOST_DEVICE const float* at(int32_t group, int32_t line, int32_t depth) const {
    return values.first.at<float>(line / line_run, depth / depth_run) + group * values.stride;
  }
};

// out[r] = x[r] w[g] + bias[g]. The operands are both bfloat16, or each E4M3 or E5M2.
struct ScaledRowProduct {
  GroupTable groups;
  Matrix x;         // [rows, in]
  Scales x_scales;  // lines count from the start of the buffer
  MatrixStack w;    // [groups, in, out]; FP8 tensor cores need it contiguous along `in`
  Scales w_scales;
  Matrix bias;              // optional [groups, out], any float type
  Matrix out;               // [rows, out], any float type
  bool zero_fill = false;   // rows outside the groups become zero instead of staying unwritten
  bool accumulate = false;  // adds to a float32 `out`; never together with zero_fill
};

// out[g] = x[rows of g]^T y[rows of g], from transposed FP8 operands. The rows of group g are the columns
// from kScaleBlock * first_blocks[g] on, followed by zeros up to a multiple of kScaleBlock. Depth counts from
// the start of the buffer.
struct ScaledGroupProduct {
  GroupTable groups;
  const int32_t* first_blocks = nullptr;  // [groups], trusted to keep each group within the buffers
  Matrix x;                               // [in, kScaleBlock * blocks]
  Scales x_scales;
  Matrix y;  // [out, kScaleBlock * blocks]
  Scales y_scales;
  MatrixStack out;          // [groups, in, out], any float type
  bool accumulate = false;  // adds to a float32 `out`
};

// Any dimension may be zero.
void run(const Queue& queue, const ScaledRowProduct& product);
void run(const Queue& queue, const ScaledGroupProduct& product);

// The kActivate or kActivateGrad epilogue of `product` as a pass of its own, for products that can only
// store. `sums` holds p rounded to T, and may be the pre-activations of kActivate. No operand or bias is
// read.
void run_epilogue(const Queue& queue, const RowProduct& product, const Matrix& sums);

}  // namespace turnout::gemm
