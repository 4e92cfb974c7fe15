#include "cuda/each.cuh"
#include "gemm/fallback/quantizing.h"

namespace turnout {

template void for_each_item_gpu(void*, int64_t, const gemm::QuantizingPass<gemm::Finish::kActivate>&);
template void for_each_item_gpu(void*, int64_t, const gemm::QuantizingPass<gemm::Finish::kActivateGrad>&);

}  // namespace turnout
