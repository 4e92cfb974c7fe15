#include "gemm/sm90/large_packed/kernel.cuh"

namespace turnout::gemm::sm90::large_packed {

template void launch_kernel<BFloat16, false>(void*, const Launch&, Finish);
template void launch_kernel<BFloat16, true>(void*, const Launch&, Finish);

}  // namespace turnout::gemm::sm90::large_packed
