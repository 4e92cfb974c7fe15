// The packed kernel of Hopper, for one product or for the two of a chain.
#pragma once

#include "gemm/packed/tile.cuh"

namespace turnout::gemm::packed::hopper {

bool supports(const Params& params);
bool supports(const Params& first, const Params& second);

void run(void* stream, const Params& params);
void run(void* stream, const Params& first, const Params& second);

}  // namespace turnout::gemm::packed::hopper
