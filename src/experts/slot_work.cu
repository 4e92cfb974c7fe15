#include "cuda/each.cuh"
#include "experts/slot_work.h"

namespace turnout {

template void for_each_item_gpu(void*, int64_t, const experts::FindLocalId&);
template void for_each_item_gpu(void*, int64_t, const experts::NumberRows&);
template void for_each_item_gpu(void*, int64_t, const experts::SumDots&);

}  // namespace turnout
