#include "gemm/sm90/launchers.cuh"

namespace turnout::gemm::sm90 {

template void launch_fprop_or_dgrad<BFloat16>(void*, const Params&, Finish, bool);
template void launch_wgrad<BFloat16>(void*, const Params&);

}  // namespace turnout::gemm::sm90
