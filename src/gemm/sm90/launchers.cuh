// The kernels of a 16-bit type. Each type has a file of its own, so that they compile side by side.
#pragma once

#include "gemm/sm90/consumer.cuh"
#include "gemm/sm90/epilogue_activation.cuh"
#include "gemm/sm90/epilogue_store.cuh"
#include "gemm/sm90/kernel.cuh"

namespace turnout::gemm::sm90 {

template <typename T>
void launch_fprop_or_dgrad(void* stream, const Params& params, Finish finish, bool k_major) {
  const auto launch_with = [&]<typename TileEpilogue>() {
    if (k_major) return launch_kernel<false, true, Consumer<T, false, true, TileEpilogue>>(stream, params);
    launch_kernel<false, false, Consumer<T, false, false, TileEpilogue>>(stream, params);
  };
  switch (finish) {
    case Finish::kStore: return launch_with.template operator()<StoreEpilogue<T, false>>();
    case Finish::kActivate: return launch_with.template operator()<ActivateEpilogue<T>>();
    case Finish::kActivateGrad: return launch_with.template operator()<ActivateGradEpilogue<T>>();
  }
}

template <typename T>
void launch_wgrad(void* stream, const Params& params) {
  launch_kernel<true, false, Consumer<T, true, false, StoreEpilogue<T, true>>>(stream, params);
}

}  // namespace turnout::gemm::sm90
