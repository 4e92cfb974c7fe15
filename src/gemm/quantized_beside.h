// A product of FP8 codes whose weights are still to be quantized, which Hopper does while it multiplies.
#pragma once

#include "core/stage.h"
#include "gemm/problem.h"
#include "quant/jobs.h"

namespace turnout::gemm {

// The same as running `job` and then the product. The job makes its `b` from these bfloat16 `weights`, in
// squares under scales that are powers of two.
void run_with_weights(const Stage& stage, const Problem& product, const MatrixStack& weights,
                      const quant::QuantizeJob& job);

}  // namespace turnout::gemm
