// Counting slots inside a routing kernel. A block counts in shared memory. If it has its sequence to itself,
// it stores the counts. Otherwise it adds them to a row that a kernel of its own has cleared.
#pragma once

#include <cstdint>

#include "router/route.h"

namespace turnout::router {

// How a launch divides the tokens.
struct Shares {
  int blocks_per_sequence;
};

// Blocks of at least `min_tokens` tokens, and no more than `max_blocks` unless there are more sequences.
// It launches the clearing of the counts, if they need it.
Shares share_out(void* stream, const Route& route, int min_tokens, int max_blocks);

// Where a block and a warp stand in that division.
struct Post {
  int sequence;
  int part;
  int warp;
  int workers;

  __device__ explicit Post(const Shares& shares)
      : sequence(blockIdx.x / shares.blocks_per_sequence),
        part(blockIdx.x % shares.blocks_per_sequence),
        warp(__shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0)),
        workers(blockDim.x / kWarpSize) {}
};

// Every thread of the block constructs one and closes it. Both are barriers.
class Tally {
 public:
  __device__ Tally(const Route& route, const Shares& shares, const Post& post, int* shared_counts)
      : route_(route), shares_(shares), post_(post), counts_(shared_counts) {
    each_expert([&](int expert) { counts_[expert] = 0; });
    __syncthreads();
  }

  __device__ void operator()(int expert) const { atomicAdd(&counts_[expert], 1); }

  __device__ void close() const {
    __syncthreads();
    if (route_.counts == nullptr) return;
    each_expert([&](int expert) {
      if (alone()) {
        row()[expert] = counts_[expert];
      } else if (counts_[expert] != 0) {
        atomicAdd(&row()[expert], counts_[expert]);
      }
    });
  }

 private:
  template <typename Body>
  __device__ void each_expert(const Body& body) const {
#pragma unroll 1
    for (int expert = threadIdx.x; expert < route_.experts(); expert += blockDim.x) body(expert);
  }
  __device__ bool alone() const { return shares_.blocks_per_sequence == 1; }
  __device__ int32_t* row() const { return route_.counts + int64_t{post_.sequence} * route_.experts(); }

  const Route& route_;
  const Shares& shares_;
  const Post& post_;
  int* counts_;
};

}  // namespace turnout::router
