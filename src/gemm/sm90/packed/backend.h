// The packed kernel of Hopper, for one product and its `next`.
#pragma once

#include "gemm/problem.h"

namespace turnout::gemm::packed::sm90 {

bool takes(const Problem& product);
void run(void* stream, const Problem& product);

}  // namespace turnout::gemm::packed::sm90
