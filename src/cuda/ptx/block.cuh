// A block's barrier, and values that the compiler must read where they are asked for.
#pragma once

#include <cstdint>

namespace turnout::ptx {

// Warps may reach it at different places, but each must be converged.
template <int kBarrier, int kThreads>
__device__ __forceinline__ void bar_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

// Nothing that follows from these two is moved out of a loop.
__device__ __forceinline__ uint32_t volatile_thread_index() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

__device__ __forceinline__ int volatile_zero() {
  int zero;
  asm volatile("mov.u32 %0, 0;" : "=r"(zero));
  return zero;
}

}  // namespace turnout::ptx
