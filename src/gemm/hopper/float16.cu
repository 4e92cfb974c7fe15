#include "gemm/hopper/launchers.cuh"

namespace turnout::gemm::hopper {

template void launch_row_product<Float16>(void*, const Params&, Epilogue, bool);
template void launch_group_product<Float16>(void*, const Params&);

}  // namespace turnout::gemm::hopper
