// The kernels of the scaled products whose epilogues quantize.
#include "gemm/sm90/backend.h"
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/scaled_consumer.cuh"

namespace turnout::gemm::sm90 {

void launch_quantizing(void* stream, const Params& params, Finish finish, DType a) {
  const auto launch = [&]<typename A, typename TileEpilogue>() {
    launch_kernel<false, true, ScaledConsumer<A, E4M3, false, true, TileEpilogue>>(stream, params);
  };
  if (finish == Finish::kActivate) return launch.operator()<E4M3, QuantizingActivate>();
  if (a == DType::kFloat8E4M3) return launch.operator()<E4M3, QuantizingActivateGrad>();
  launch.operator()<E5M2, QuantizingActivateGrad>();
}

}  // namespace turnout::gemm::sm90
