#include "cuda/each.cuh"
#include "gemm/cublaslt/steps.h"

namespace turnout {

template void for_each_item_gpu(void*, int64_t, const gemm::cublaslt::ListGroups&);
template void for_each_item_gpu(void*, int64_t, const gemm::cublaslt::FillRows&);

}  // namespace turnout
