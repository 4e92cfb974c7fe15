// Fills the group table with one block: a running sum gives each group its rows, and counting the groups that
// are larger gives its place.
#include <cub/block/block_scan.cuh>

#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "gemm/groups.h"

namespace turnout::gemm {
namespace {

constexpr int kThreads = 256;

// Sums stop at the last row. Two row counts below 2^31 cannot overflow on the way.
struct SaturatingSum {
  uint32_t limit;
  __device__ uint32_t operator()(uint32_t a, uint32_t b) const { return min(a + b, limit); }
};

__global__ void __launch_bounds__(kThreads)
    fill_table(Matrix sizes, DeviceScalar first_group, GroupTable table) {
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  extern __shared__ int32_t bounds[];  // local group g has rows [bounds[g], bounds[g + 1])
  ptx::await_previous_kernel();

  const int64_t offset = first_group.load();
  const SaturatingSum sum{static_cast<uint32_t>(table.rows)};
  uint32_t next_row = 0;
  const auto scan_chunk = [&](int64_t index, bool counts) {
    const uint32_t rows = counts ? clamped_size(sizes, index, table.rows) : 0;
    uint32_t end;
    uint32_t total;
    Scan(scan_storage).InclusiveScan(rows, end, sum, total);
    __syncthreads();
    end = sum(next_row, end);
    next_row = sum(next_row, total);
    return end;
  };
  for (int64_t chunk = 0; chunk < min(offset, sizes.rows); chunk += kThreads) {
    scan_chunk(chunk + threadIdx.x, chunk + threadIdx.x < offset);
  }
  if (threadIdx.x == 0) bounds[0] = next_row;
  for (int chunk = 0; chunk < table.count; chunk += kThreads) {
    const int group = chunk + threadIdx.x;
    const uint32_t end = scan_chunk(offset + group, group < table.count);
    if (group < table.count) bounds[group + 1] = end;
  }
  __syncthreads();

  int occupied = 0;
  for (int chunk = 0; chunk < table.count; chunk += kThreads) {
    const int group = chunk + threadIdx.x;
    const int rows = group < table.count ? bounds[group + 1] - bounds[group] : 0;
    if (group < table.count) {
      int place = 0;
#pragma unroll 8
      for (int other = 0; other < table.count; ++other) {
        place += bounds[other + 1] - bounds[other] > rows - (other < group ? 1 : 0);
      }
      table.enter(place, {group, bounds[group], rows});
    }
    occupied += __syncthreads_count(rows > 0);
  }
  if (threadIdx.x == 0) *table.summary = {bounds[0], bounds[table.count], occupied, 0};
}

}  // namespace

void fill_group_table_gpu(void* stream, const Matrix& sizes, const DeviceScalar& offset,
                          const GroupTable& table) {
  // The compiler reads the bounds 16 bytes at a time.
  const size_t shared_bytes = round_up<size_t>((table.count + 1) * sizeof(int32_t), 16) + 16;
  cuda::launch(fill_table, {.threads = kThreads, .shared_bytes = shared_bytes}, stream, sizes, offset, table);
}

}  // namespace turnout::gemm
