// A few small products, by which a path is compared with our own kernels before anything relies on it.
#pragma once

#include <dlpack/dlpack.h>

#include "gemm/cublaslt/backend.h"

namespace turnout::gemm::cublaslt {

// Fails with the reason unless every result agrees, or with cuda::OutOfMemory if it cannot tell. The device
// is the current one, and calls on it do not take the path yet.
void hold_trial(turnout_path path, DLDevice device, void* stream, const Multiply& multiply);

}  // namespace turnout::gemm::cublaslt
