#include "gemm/hopper/chain.cuh"

namespace turnout::gemm::hopper {

template void launch_chain<BFloat16>(void*, const Params&, const Params&, bool);
template void launch_chain<Float16>(void*, const Params&, const Params&, bool);

}  // namespace turnout::gemm::hopper
