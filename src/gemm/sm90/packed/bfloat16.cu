#include "gemm/sm90/packed/kernel.cuh"

namespace turnout::gemm::packed::sm90 {

template void launch_kernel<BFloat16>(void*, const Launch&, int64_t, size_t);

}  // namespace turnout::gemm::packed::sm90
