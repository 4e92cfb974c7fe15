#pragma once

#include <cuda_runtime_api.h>

namespace turnout::cuda {

// Throws a TURNOUT_DEVICE_ERROR that says what we were `doing`.
void check(cudaError_t result, const char* doing);

// Asked of the runtime, so that the library does not link the driver.
void* driver_function(const char* name);

}  // namespace turnout::cuda
