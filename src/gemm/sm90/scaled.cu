// The kernels of the scaled products.
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/scaled_consumer.cuh"

namespace turnout::gemm::sm90 {
namespace {

template <bool kWgrad>
void launch_fp8(void* stream, const Params& params, DType a, DType b) {
  const auto launch_with = [&]<typename A>() {
    if constexpr (!kWgrad || std::is_same_v<A, E4M3>) {
      if (b == DType::kFloat8E5M2)
        return launch_kernel<kWgrad, true, ScaledConsumer<A, E5M2, kWgrad, true>>(stream, params);
    }
    launch_kernel<kWgrad, true, ScaledConsumer<A, E4M3, kWgrad, true>>(stream, params);
  };
  if (a == DType::kFloat8E4M3) return launch_with.template operator()<E4M3>();
  launch_with.template operator()<E5M2>();
}

}  // namespace

void launch_scaled_fprop_or_dgrad(void* stream, const Params& params, DType a, DType b, bool k_major) {
  if (a != DType::kBFloat16) return launch_fp8<false>(stream, params, a, b);
  if (k_major)
    return launch_kernel<false, true, ScaledConsumer<BFloat16, BFloat16, false, true>>(stream, params);
  launch_kernel<false, false, ScaledConsumer<BFloat16, BFloat16, false, false>>(stream, params);
}

void launch_scaled_wgrad(void* stream, const Params& params, DType a, DType b) {
  launch_fp8<true>(stream, params, a, b);
}

}  // namespace turnout::gemm::sm90
