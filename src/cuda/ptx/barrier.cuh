// Shared-memory barriers and thread block clusters (sm_90). Addresses are 32-bit shared-memory ones.
#pragma once

#include <cstdint>

namespace turnout::ptx {

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The address of the same variable in block `rank` of the cluster.
__device__ __forceinline__ uint32_t mapa(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The barrier may be another block's.
__device__ __forceinline__ void mbarrier_arrive_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(uint32_t{condition})
      : "memory");
}

// Arrives, and makes the phase also wait for `bytes` of asynchronous writes. The barrier may be another
// block's.
__device__ __forceinline__ void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once all of this thread's cp.async so far have landed.
__device__ __forceinline__ void cp_async_mbarrier_arrive_noinc(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase with this parity. A debug build faults after 5 to 9 seconds, by a store to
// address 0: a trap instruction would make ptxas ignore setmaxnreg. It reads the global timer, because a
// block that was preempted can resume on an SM with another clock.
__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, uint32_t parity) {
#if TURNOUT_TRAP_ON_STALL
  asm volatile(R"({
      .reg .pred p;
      .reg .s32 start, waited;
      mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;
      @p bra.uni DONE;
      mov.u32 start, %%globaltimer_hi;
    WAIT:
      mov.u32 waited, %%globaltimer_hi;
      sub.s32 waited, waited, start;
      setp.gt.s32 p, waited, 1;
      @p st.global.s32 [%2], waited;
      mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;
      @!p bra.uni WAIT;
    DONE:
  })" ::"r"(barrier),
               "r"(parity), "l"(uint64_t{0})
               : "memory");
#else
  asm volatile(R"({
      .reg .pred p;
    WAIT:
      mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;
      @!p bra.uni WAIT;
  })" ::"r"(barrier),
               "r"(parity)
               : "memory");
#endif
}

// Writes to any block of the cluster, and counts the 16 bytes on a barrier of that block.
__device__ __forceinline__ void st_async(uint32_t target, int4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          target),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(barrier)
      : "memory");
}

// For all threads of the cluster. It orders no memory: a release here would wait for every store in flight.
__device__ __forceinline__ void barrier_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ __forceinline__ uint32_t cluster_ctarank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// True in one lane of the warp.
__device__ __forceinline__ bool elect_sync() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

}  // namespace turnout::ptx
