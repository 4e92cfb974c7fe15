// The Hopper backend of the grouped products.
#pragma once

#include "gemm/problem.h"

namespace turnout::gemm::sm90 {

// It takes 16-bit and FP8 operands whose widths, strides and addresses are multiples of 16 bytes.
bool takes(const Problem& product);
void run(void* stream, const Problem& product, void* workspace);

// What an fprop or a dgrad with `n` columns of accumulators tells every kernel of its groups and its
// epilogue.
struct Params;
Params describe_epilogue(const Problem& product, int32_t n);

// For products that scale their steps.
inline constexpr int kMaxScaledStages = 4;
bool takes_scaled(const Problem& product);
void run_scaled(void* stream, const Problem& product, uint32_t awaited_squares = 0);

// Starts making the product's `b`, E4M3 in squares, from these bfloat16 weights, mostly on `sms` SMs. Returns
// the `awaited_squares` with which run_scaled must follow. No line of L1 may hold scales of two groups.
uint32_t quantize_beside(void* stream, const Problem& product, const MatrixStack& weights, int sms);

// For those of them whose epilogues quantize. `a` is the type of the rows.
void launch_quantizing(void* stream, const Params& params, Finish finish, DType a);

}  // namespace turnout::gemm::sm90
