#include "cuda/each.cuh"
#include "gemm/thin/steps.h"

namespace turnout {

template void for_each_item_gpu(void*, int64_t, const gemm::thin::PackFactor&);
template void for_each_item_gpu(void*, int64_t, const gemm::thin::SumParts&);
template void for_each_item_gpu(void*, int64_t, const gemm::thin::SumSlices&);
template void for_each_item_gpu(void*, int64_t, const gemm::thin::WeighRows&);

}  // namespace turnout
