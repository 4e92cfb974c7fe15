#include "cuda/each.cuh"
#include "experts/band_work.h"

namespace turnout {

template void for_each_item_gpu(void*, int64_t, const experts::TabulateBands&);
template void for_each_item_gpu(void*, int64_t, const experts::DifferentiateBands&);
template void for_each_item_gpu(void*, int64_t, const experts::SumGroups&);

}  // namespace turnout
