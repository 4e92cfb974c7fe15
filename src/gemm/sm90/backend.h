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
bool takes_scaled(const Problem& product);
void run_scaled(void* stream, const Problem& product);

// For those of them whose epilogues quantize. `a` is the type of the rows.
void launch_quantizing(void* stream, const Params& params, Finish finish, DType a);

}  // namespace turnout::gemm::sm90
