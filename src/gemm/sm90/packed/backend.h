// The packed kernel of Hopper, for one product and its `next`.
#pragma once

#include "gemm/one_token.h"

namespace turnout::gemm::packed::sm90 {

bool takes(const Problem& product);
void run(void* stream, const Problem& product);

bool takes(const OneToken& token);
void run(void* stream, const OneToken& token);

}  // namespace turnout::gemm::packed::sm90
