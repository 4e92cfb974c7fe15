// Ordering between ordinary accesses to global memory and the tensor memory accelerator's (sm_90).
#pragma once

namespace turnout::ptx {

// Makes the writes that this thread has seen visible to the copies that follow.
__device__ __forceinline__ void fence_proxy_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace turnout::ptx
