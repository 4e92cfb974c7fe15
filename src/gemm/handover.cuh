// How the blocks of a persistent kernel share out work, and hand each other rows, through the group table.
//
// A kernel that runs a RowProductChain draws every tile by ticket, the first product's first. Those wait for
// nothing, and a running block holds each, so the kernel ends however few of its blocks run at a time.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/warp.h"
#include "gemm/groups.h"

namespace turnout::gemm {

// Only lane 0 gets it.
__device__ __forceinline__ int draw_ticket(const GroupTable& groups) {
  return lane_index() == 0 ? atomicAdd(&groups.summary->ticket, 1) : 0;
}

// For a ticket that found no work. Whoever has the last of all `tickets` resets the counter for the next
// kernel.
__device__ __forceinline__ void return_ticket(const GroupTable& groups, int ticket, int tickets) {
  if (lane_index() == 0 && ticket == tickets - 1) groups.summary->ticket = 0;
}

// One thread reports rows that are stored in one column of tiles. A barrier lies between it and their
// writers.
__device__ __forceinline__ void report_rows(const GroupTable& groups, int group, int rows) {
  ptx::add_release(&groups.progress[group], rows);
}

// Until all `rows` of a group have been reported in each column of tiles.
__device__ __forceinline__ void await_group(const GroupTable& groups, int group, uint32_t rows,
                                            int tile_cols) {
  while (ptx::load_acquire(&groups.progress[group]) != rows * tile_cols) __nanosleep(20);
  __syncwarp();
}

}  // namespace turnout::gemm
