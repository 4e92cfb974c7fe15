#include "cuda/each.cuh"
#include "gemm/fallback/steps.h"

namespace turnout {

template void for_each_item_gpu(void*, int64_t, const gemm::SizesOfSplits&);
template void for_each_item_gpu(void*, int64_t, const gemm::SplitsOfGroups&);
template void for_each_item_gpu(void*, int64_t, const gemm::BatchesOfGroups&);
template void for_each_item_gpu(void*, int64_t, const gemm::MatchSplits&);
template void for_each_item_gpu(void*, int64_t, const gemm::TabulateRowScales&);
template void for_each_item_gpu(void*, int64_t, const gemm::TabulateWeightScales&);
template void for_each_item_gpu(void*, int64_t, const gemm::PadGroups&);
template void for_each_item_gpu(void*, int64_t, const gemm::CopyStack&);

}  // namespace turnout
