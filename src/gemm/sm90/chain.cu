#include "gemm/sm90/chain.cuh"

namespace turnout::gemm::sm90 {

template void launch_chain<BFloat16>(void*, const Params&, const Params&, bool);
template void launch_chain<Float16>(void*, const Params&, const Params&, bool);

}  // namespace turnout::gemm::sm90
