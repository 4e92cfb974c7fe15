// The kernels of the scaled products.
#include "gemm/hopper/kernel.cuh"
#include "gemm/hopper/scaled_consumer.cuh"

namespace turnout::gemm::hopper {
namespace {

template <bool kSumsRows>
void launch_fp8(void* stream, const Params& params, DType a, DType b) {
  const auto launch_with = [&]<typename A>() {
    if constexpr (!kSumsRows || std::is_same_v<A, E4M3>) {
      if (b == DType::kFloat8E5M2)
        return launch_kernel<kSumsRows, true, ScaledConsumer<A, E5M2, kSumsRows, true>>(stream, params);
    }
    launch_kernel<kSumsRows, true, ScaledConsumer<A, E4M3, kSumsRows, true>>(stream, params);
  };
  if (a == DType::kFloat8E4M3) return launch_with.template operator()<E4M3>();
  launch_with.template operator()<E5M2>();
}

}  // namespace

void launch_scaled_row_product(void* stream, const Params& params, DType a, DType b, bool k_major) {
  if (a != DType::kBFloat16) return launch_fp8<false>(stream, params, a, b);
  if (k_major)
    return launch_kernel<false, true, ScaledConsumer<BFloat16, BFloat16, false, true>>(stream, params);
  launch_kernel<false, false, ScaledConsumer<BFloat16, BFloat16, false, false>>(stream, params);
}

void launch_scaled_group_product(void* stream, const Params& params, DType a, DType b) {
  launch_fp8<true>(stream, params, a, b);
}

}  // namespace turnout::gemm::hopper
