// The kernels of a 16-bit type. Each type has a file of its own, so that they compile side by side.
#pragma once

#include "gemm/hopper/consumer.cuh"
#include "gemm/hopper/epilogue_activation.cuh"
#include "gemm/hopper/epilogue_store.cuh"
#include "gemm/hopper/kernel.cuh"

namespace turnout::gemm::hopper {

template <typename T>
void launch_row_product(void* stream, const Params& params, Epilogue epilogue, bool k_major) {
  const auto launch_with = [&]<typename TileEpilogue>() {
    if (k_major) return launch_kernel<false, true, Consumer<T, false, true, TileEpilogue>>(stream, params);
    launch_kernel<false, false, Consumer<T, false, false, TileEpilogue>>(stream, params);
  };
  switch (epilogue) {
    case Epilogue::kStore: return launch_with.template operator()<StoreEpilogue<T, false>>();
    case Epilogue::kActivate: return launch_with.template operator()<ActivateEpilogue<T>>();
    case Epilogue::kActivateGrad: return launch_with.template operator()<ActivateGradEpilogue<T>>();
  }
}

template <typename T>
void launch_group_product(void* stream, const Params& params) {
  launch_kernel<true, false, Consumer<T, true, false, StoreEpilogue<T, true>>>(stream, params);
}

}  // namespace turnout::gemm::hopper
