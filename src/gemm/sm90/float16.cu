#include "gemm/sm90/launchers.cuh"

namespace turnout::gemm::sm90 {

template void launch_fprop_or_dgrad<Float16>(void*, const Params&, Finish, bool);
template void launch_wgrad<Float16>(void*, const Params&);

}  // namespace turnout::gemm::sm90
