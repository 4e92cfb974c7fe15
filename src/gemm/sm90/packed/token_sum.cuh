// One token's result. Of the blocks that have a run's columns, one for each slot, the last to end adds up the
// slots' rows. Its first consumer warp does so, since the others have too few registers.
#pragma once

#include "cuda/ptx/block.cuh"
#include "dispatch/sum_rows.cuh"
#include "gemm/sm90/packed/pipeline.cuh"

namespace turnout::gemm::packed::sm90 {

// For the consumers of the first product.
__device__ __forceinline__ void zero_arrivals(const Launch& launch) {
  static_assert(kTokenCounters == kConsumerWarps * kWarpSize);
  if (launch.has_one_token() && blockIdx.x == 0) launch.arrivals[threadIdx.x] = 0;
}

// Lane l has slot l.
__device__ __forceinline__ dispatch::WeightedRow own_term(const Launch& launch) {
  const int slot = lane_index();
  if (slot >= launch.groups().rows || launch.token.expert_of(slot) < 0) return {};
  return {slot, launch.token.weights.load_float(0, slot)};
}

// For that warp, and for the epilogue's once they have stored all.
__device__ __forceinline__ void meet_for_sum() {
  __syncwarp();
  ptx::bar_sync<1, (1 + kEpilogueWarps) * kWarpSize>();
}

template <typename T>
__device__ __forceinline__ void sum_if_last(const Launch& launch) {
  using Piece = dispatch::VectorPiece<T>;
  const Params& params = launch.products[0];
  const int run = blockIdx.x % launch.runs;
  const dispatch::WeightedRow term = own_term(launch);
  ptx::await_previous_kernel();
  meet_for_sum();
  const uint32_t arrived = lane_index() == 0 ? ptx::add_acquire_release(&launch.arrivals[run], 1) : 0;
  if (uniform(arrived) + 1 != launch.groups().rows) return;
  __syncwarp();
  Matrix rows = params.out;
  rows.row_stride /= Piece::kLength;
  const uint32_t run_pieces = launch.run_lengths[0] * params.tile_outputs / Piece::kLength;
  const uint32_t end = min((run + 1) * run_pieces, static_cast<uint32_t>(launch.token_out.cols));
#pragma unroll 1
  for (uint32_t first = run * run_pieces; first < end; first += kWarpSize) {
    dispatch::RowSum<Piece, 1> sum{first + lane_index(), end};
    for (uint32_t kept = __ballot_sync(kAllLanes, term.row >= 0); kept != 0;)
      kept = sum.add_batch(rows, term, kept);
    sum.store(launch.token_out, 0);
  }
}

}  // namespace turnout::gemm::packed::sm90
