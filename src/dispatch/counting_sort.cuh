// A stable counting sort of items 0, 1, ... into buckets. A `Sort` says what is sorted:
//
//   Sort prepared()                             a copy that has read its device scalars
//   int bucket(int item)                        where the item belongs
//   void place(int item, int bucket, int row)   receives its place in the sorted order
//   void report(int bucket, int size)           receives each bucket's size, once
//
// Each block owns a run of items and each of its warps a part of that run. An item's row is its bucket's
// first row, plus the bucket's items in earlier blocks, in earlier warps, and earlier in its own warp. Three
// launches count for each block, scan those counts and place the items. A single block needs only the last.
#pragma once

#include <algorithm>
#include <cub/warp/warp_scan.cuh>

#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/warp.h"
#include "dispatch/peers.cuh"
#include "dispatch/plan.h"

namespace turnout::dispatch::counting {

constexpr int kMaxWarps = 16;
constexpr int kLoadsInFlight = 4;
constexpr int kScanWarps = 4;

using Scan = cub::WarpScan<int>;

// Item numbers are unsigned, since a run's end may lie a little past 2^31.
struct Layout {
  uint32_t items;
  uint32_t warp_items;
  int warps;  // those that own items; a block has more if it has more buckets to scan
  int buckets;
  SortScratch scratch;

  __device__ int32_t& count(int block, int bucket) const {
    return scratch.block_counts[block * buckets + bucket];
  }
};

// In shared memory, a row of `buckets` counters for the block and one for each warp.
struct Counters {
  int32_t* first_row;
  int32_t* by_warp;  // a warp's count, and later its next row within the bucket
};

// Calls visit(item, bucket) on this warp's items, 32 at a time and in order. Spare lanes get bucket -1.
template <typename Sort, typename Visit>
__device__ __forceinline__ void for_each_item(const Sort& sort, const Layout& layout, Visit visit) {
  // The shuffle tells the compiler that the lanes stay together.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  if (warp >= layout.warps) return;
  const uint32_t begin = (blockIdx.x * layout.warps + warp) * layout.warp_items;
  const uint32_t end = min(begin + layout.warp_items, layout.items);
  for (uint32_t first = begin; first < end; first += kLoadsInFlight * kWarpSize) {
    int buckets[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      // Loading the last item again keeps the loads free of branches.
      buckets[i] = sort.bucket(min(first + i * kWarpSize + lane_index(), end - 1));
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t item = first + i * kWarpSize + lane_index();
      if (first + i * kWarpSize < end) visit(item, item < end ? buckets[i] : -1);
    }
  }
}

__device__ __forceinline__ void clear(int32_t* counters, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) counters[i] = 0;
  __syncthreads();
}

template <typename Sort>
__device__ __forceinline__ void count_items(const Sort& sort, const Layout& layout, int32_t* counts) {
  for_each_item(sort, layout, [&](uint32_t, int bucket) {
    if (bucket >= 0) atomicAdd(&counts[bucket], 1);
  });
}

// Turns the warps' counts of one bucket into their first rows within it. Returns the row after the last.
__device__ __forceinline__ int scan_warps(const Layout& layout, const Counters& counters, int bucket,
                                          int next) {
  constexpr int kBatch = 8;
  int32_t* column = counters.by_warp + bucket;
  for (int first = 0; first < layout.warps; first += kBatch) {
    int counts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      counts[i] = first + i < layout.warps ? column[(first + i) * layout.buckets] : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < layout.warps) column[(first + i) * layout.buckets] = next;
      next += counts[i];
    }
  }
  return next;
}

template <typename Sort>
__device__ __forceinline__ void scan_buckets(const Sort& sort, const Layout& layout,
                                             const Counters& counters) {
  __shared__ Scan::TempStorage scan_storage[kMaxWarps];
  __shared__ int warp_sums[kMaxWarps];
  int next_row = 0;
  for (int first = 0; first < layout.buckets; first += blockDim.x) {
    const int bucket = first + threadIdx.x;
    int size = 0;
    if (bucket < layout.buckets) {
      const bool alone = layout.scratch.blocks == 1;
      const int earlier = alone ? 0 : layout.count(blockIdx.x, bucket);
      const int total = alone ? 0 : layout.count(layout.scratch.blocks, bucket);
      const int through_this_block = scan_warps(layout, counters, bucket, earlier);
      size = alone ? through_this_block : total;
      if (blockIdx.x == 0) sort.report(bucket, size);
    }
    int in_warp = 0;
    Scan(scan_storage[warp_index()]).ExclusiveSum(size, in_warp);
    if (lane_index() == kWarpSize - 1) warp_sums[warp_index()] = in_warp + size;
    __syncthreads();
    const int sum = lane_index() < blockDim.x / kWarpSize ? warp_sums[lane_index()] : 0;
    const int before_warp = __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? sum : 0);
    if (bucket < layout.buckets) counters.first_row[bucket] = next_row + before_warp + in_warp;
    next_row += __reduce_add_sync(kAllLanes, sum);
    __syncthreads();
  }
}

template <typename Sort>
__device__ __forceinline__ void place_items(const Sort& sort, const Layout& layout, const int32_t* first_row,
                                            int32_t* next_in_bucket) {
  for_each_item(sort, layout, [&](uint32_t item, int bucket) {
    const uint32_t peers = lanes_with(bucket, layout.buckets);
    const int rank = __popc(peers & ((1U << lane_index()) - 1));
    const int next = bucket >= 0 ? next_in_bucket[bucket] : 0;
    __syncwarp();
    if (bucket >= 0) {
      if (rank == 0) next_in_bucket[bucket] = next + __popc(peers);
      sort.place(item, bucket, first_row[bucket] + next + rank);
    }
    __syncwarp();
  });
}

template <typename Sort>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize) count_blocks(Sort sort, Layout layout) {
  extern __shared__ int32_t memory[];
  clear(memory, layout.buckets);
  ptx::await_previous_kernel();
  count_items(sort.prepared(), layout, memory);
  __syncthreads();
  for (int bucket = threadIdx.x; bucket < layout.buckets; bucket += blockDim.x) {
    layout.count(blockIdx.x, bucket) = memory[bucket];
  }
}

// A warp turns one bucket's counts into those of all earlier blocks, followed by the bucket's size.
static __global__ void __launch_bounds__(kScanWarps* kWarpSize) scan_blocks(Layout layout) {
  constexpr int kLaneBlocks = SortScratch::kMaxBlocks / kWarpSize;
  __shared__ Scan::TempStorage storage[kScanWarps];
  ptx::await_previous_kernel();
  const auto bucket = static_cast<int>(warp_in_grid());
  if (bucket >= layout.buckets) return;
  const int first = lane_index() * kLaneBlocks;
  int counts[kLaneBlocks];
  int next = 0;
#pragma unroll
  for (int i = 0; i < kLaneBlocks; ++i)
    counts[i] = layout.count(min(first + i, layout.scratch.blocks - 1), bucket);
#pragma unroll
  for (int i = 0; i < kLaneBlocks; ++i) next += first + i < layout.scratch.blocks ? counts[i] : 0;
  int size = 0;
  Scan(storage[warp_index()]).ExclusiveSum(next, next, size);
#pragma unroll
  for (int i = 0; i < kLaneBlocks; ++i) {
    if (first + i < layout.scratch.blocks) layout.count(first + i, bucket) = next;
    next += counts[i];
  }
  if (lane_index() == 0) layout.count(layout.scratch.blocks, bucket) = size;
}

template <typename Sort>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize) sort_blocks(Sort unprepared, Layout layout) {
  extern __shared__ int32_t memory[];
  const Counters counters{memory, memory + layout.buckets};
  int32_t* own_counters = counters.by_warp + warp_index() * layout.buckets;
  clear(counters.by_warp, layout.warps * layout.buckets);
  ptx::await_previous_kernel();

  const Sort sort = unprepared.prepared();
  count_items(sort, layout, own_counters);
  __syncthreads();
  scan_buckets(sort, layout, counters);
  place_items(sort, layout, counters.first_row, own_counters);
}

template <typename Sort>
void sort(void* stream, const Sort& sort, int64_t items, int buckets, const SortScratch& scratch) {
  constexpr int64_t kStaticSharedBytes = 1024;
  const int64_t row_bytes = buckets * sizeof(int32_t);
  const int64_t rows_that_fit = (cuda::current_device().max_shared_bytes - kStaticSharedBytes) / row_bytes;
  const int64_t rounds = std::max<int64_t>(ceil_div<int64_t>(items, scratch.blocks * kWarpSize), 1);
  const int64_t warp_rounds = ceil_div(rounds, std::min<int64_t>(rows_that_fit - 1, kMaxWarps));
  const Layout layout{.items = static_cast<uint32_t>(items),
                      .warp_items = static_cast<uint32_t>(warp_rounds * kWarpSize),
                      .warps = static_cast<int>(ceil_div(rounds, warp_rounds)),
                      .buckets = buckets,
                      .scratch = scratch};
  const int threads = clamp(ceil_div(buckets, kWarpSize), layout.warps, kMaxWarps) * kWarpSize;
  cuda::LaunchShape shape{scratch.blocks, threads, static_cast<size_t>(row_bytes)};
  if (scratch.blocks > 1) {
    cuda::launch(count_blocks<Sort>, shape, stream, sort, layout);
    cuda::launch(scan_blocks, {ceil_div(buckets, kScanWarps), kScanWarps * kWarpSize}, stream, layout);
  }
  shape.shared_bytes *= 1 + layout.warps;
  cuda::launch(sort_blocks<Sort>, shape, stream, sort, layout);
}

}  // namespace turnout::dispatch::counting
