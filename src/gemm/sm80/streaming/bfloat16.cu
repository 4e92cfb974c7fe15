#include "gemm/sm80/streaming/kernel.cuh"

namespace turnout::gemm::packed::streaming {

template void launch_kernel<BFloat16>(void*, const Params&, int64_t, int);

}  // namespace turnout::gemm::packed::streaming
