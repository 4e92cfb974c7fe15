// A warp's place in a pipeline: a cycle of buffers in shared memory, each with one barrier of each kind.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/warp.h"

namespace turnout::gemm {

// `kind` is an array of barriers, one for each buffer.
class PipelineState {
 public:
  __device__ __forceinline__ explicit PipelineState(int length) : length_(length) {}

  __device__ __forceinline__ int index() const { return index_; }
  __device__ __forceinline__ uint32_t phase() const { return phase_; }
  __device__ __forceinline__ uint32_t barrier(const uint64_t* kind) const {
    return ptx::shared_address(kind + index_);
  }

  __device__ __forceinline__ void wait(const uint64_t* kind) const {
    ptx::mbarrier_wait(barrier(kind), phase_);
  }
  // For a producer, which needs the buffer's last use to have ended.
  __device__ __forceinline__ void wait_for_last_phase(const uint64_t* kind) const {
    ptx::mbarrier_wait(barrier(kind), phase_ ^ 1);
  }
  __device__ __forceinline__ void arrive(const uint64_t* kind) const { ptx::mbarrier_arrive(barrier(kind)); }
  __device__ __forceinline__ void arrive_once(const uint64_t* kind) const {
    ptx::mbarrier_arrive_if(lane_index() == 0, barrier(kind));
  }

  // Returns whether the cycle begins again.
  __device__ __forceinline__ bool advance() {
    if (++index_ != length_) return false;
    index_ = 0;
    phase_ ^= 1;
    return true;
  }

 private:
  int length_;
  int index_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace turnout::gemm
