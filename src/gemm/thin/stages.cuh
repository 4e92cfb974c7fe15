// The shared memory of the thin products' kernel, and how values get into it and out of it.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/warp.h"
#include "gemm/thin/pass.h"

namespace turnout::gemm::thin {

inline constexpr int kStepRows = 16;
inline constexpr int kChunk = 8;  // elements in 16 bytes
inline constexpr int kWarpChunks = 8;
inline constexpr int kWarps = kSliceColumns / (kWarpChunks * kChunk);
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kLaneRows = kStepRows * kWarpChunks / kWarpSize;
inline constexpr int kStages = 4;
static_assert(kThreads == kStepRows * kRankStep);

struct Part {
  int32_t group;
  int32_t begin;
  int32_t rows;
};

struct SharedMemory {
  uint4 wide[kStages][kWarps][kStepRows][kWarpChunks];  // swizzled against bank conflicts
  uint4 thin[kStages][kStepRows][kRankStep / kChunk];
  float4 shares[2][kWarps][2][kWarpSize];
  alignas(16) int32_t source_rows[kMostPartRows];  // -1 from the part's end to the end of its last step
  Part part;
};

inline constexpr uint32_t kWideBytes = sizeof(SharedMemory::wide[0]);
inline constexpr uint32_t kThinBytes = sizeof(SharedMemory::thin[0]);
inline constexpr uint32_t kSharesBytes = sizeof(SharedMemory::shares[0]);

// The same value, which the compiler has to keep in a register. It would work each address out anew in every
// step, and the steps would be bound by that.
__device__ __forceinline__ uint32_t held(uint32_t value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}
template <typename T>
__device__ __forceinline__ T* held(T* pointer) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(pointer), lane_index()));
}

__device__ __forceinline__ uint32_t address_of_chunk(const SharedMemory& shared, int row, int chunk) {
  return held(ptx::shared_address(&shared.wide[0][warp_index()][row][chunk ^ (row % 8)]));
}

// Moves a part's rows into the stages, and from there to their copy. A lane has one chunk of a few
// consecutive rows of a step. What does not exist arrives as zeros.
class RowMover {
 public:
  // The lane's chunk starts at `column` of the wide rows, or does not exist if that is negative.
  __device__ __forceinline__ RowMover(const Pass& pass, SharedMemory& shared, const Part& part,
                                      int64_t column, int first_rank)
      : pass_(pass),
        source_(held(pass.wide.at<uint16_t>(0, max_of<int64_t>(column, 0)))),
        row_limit_(held(column >= 0 ? INT32_MAX : 0)),
        source_rows_(held(ptx::shared_address(&shared.source_rows[first_row()]))),
        target_(address_of_chunk(shared, first_row(), lane_index() % kWarpChunks)),
        thin_(held(
            pass.thin.at<uint16_t>(part.begin + lane_index() / 2, first_rank + lane_index() % 2 * kChunk))),
        thin_target_(held(ptx::shared_address(&shared.thin[0][lane_index() / 2][lane_index() % 2]))),
        thin_rows_(held(part.rows - lane_index() / 2)),
        loads_thin_(uniform(warp_index() == 0 && pass.thin) != 0),
        copy_(held(pass.copy.at<uint16_t>(part.begin + first_row(), max_of<int64_t>(column, 0)))),
        copy_rows_(held(column >= 0 ? part.rows - first_row() : 0)) {}

  __device__ __forceinline__ void load(uint32_t step) const {
    const uint4 four = ptx::ld_shared_v4(source_rows_ + step * kStepRows * sizeof(int32_t));
    const uint32_t rows[kLaneRows] = {four.x, four.y, four.z, four.w};
    if (pass_.is_aligned) {
      const auto row_bytes = static_cast<uint32_t>(2 * pass_.wide.row_stride);
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i)
        ptx::cp_async_or_zero(target(step, i), ptx::mad_wide(rows[i], row_bytes, source_),
                              rows[i] < row_limit_);
    } else {
#pragma unroll 1
      for (int i = 0; i < kLaneRows; ++i) load_elements(step, i);
    }
    if (!loads_thin_) return;
    ptx::cp_async_or_zero(thin_target_ + step % kStages * kThinBytes,
                          ptx::mad_wide(step * kStepRows, 2 * pass_.rank, thin_),
                          static_cast<int>(step) * kStepRows < thin_rows_);
  }

  __device__ __forceinline__ void store_copy(uint32_t step) const {
    const auto row_bytes = static_cast<uint32_t>(2 * pass_.copy.row_stride);
    uint4 chunks[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) chunks[i] = ptx::ld_shared_v4(target(step, i));
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = step * kStepRows + i;
      ptx::st_streaming_if(row < copy_rows_, const_cast<void*>(ptx::mad_wide(row, row_bytes, copy_)),
                           chunks[i]);
    }
  }

 private:
  __device__ __forceinline__ static int first_row() { return lane_index() / kWarpChunks * kLaneRows; }

  __device__ __forceinline__ uint32_t target(uint32_t step, int i) const {
    return ((target_ + step % kStages * kWideBytes) ^ (i * sizeof(uint4))) + i * kWarpChunks * sizeof(uint4);
  }

  // For rows that are not aligned.
  __device__ __forceinline__ void load_elements(uint32_t step, int i) const {
    const uint32_t row = ptx::ld_shared<uint32_t>(source_rows_ + (step * kStepRows + i) * sizeof(int32_t));
    auto* to = static_cast<uint16_t*>(__cvta_shared_to_generic(target(step, i)));
#pragma unroll
    for (int j = 0; j < kChunk; ++j)
      to[j] = row < row_limit_ ? source_[row * pass_.wide.row_stride + j * pass_.wide.col_stride] : 0;
  }

  const Pass& pass_;
  const uint16_t* const source_;
  const uint32_t row_limit_;
  const uint32_t source_rows_;
  const uint32_t target_;
  const uint16_t* const thin_;
  const uint32_t thin_target_;
  const int thin_rows_;
  const bool loads_thin_;
  uint16_t* const copy_;
  const int copy_rows_;
};

// Adds up the warps' shares of a step's projection, [16, 16], of which each thread takes one value.
class ShareAdder {
 public:
  __device__ __forceinline__ ShareAdder(const Pass& pass, SharedMemory& shared, const Part& part, int slice,
                                        int first_rank)
      : own_(held(ptx::shared_address(&shared.shares[0][warp_index()][0][lane_index()]))),
        all_(held(ptx::shared_address(shared.shares) + threadIdx.x * sizeof(float))),
        rows_(held(part.rows - row())),
        sums_(held(pass.row_sums + (int64_t{slice} * pass.groups.rows + part.begin + row()) * pass.rank +
                   first_rank + rank())),
        step_bytes_(kStepRows * pass.rank * sizeof(float)) {}

  __device__ __forceinline__ void leave(uint32_t step, const float (&accumulators)[2][4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [x, y, z, w] = accumulators[half];
      *static_cast<float4*>(__cvta_shared_to_generic(own_ + step % 2 * kSharesBytes +
                                                     half * kWarpSize * sizeof(float4))) = {x, y, z, w};
    }
  }

  __device__ __forceinline__ void add(uint32_t step) const {
    float sum = 0.0F;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      sum += ptx::ld_shared_f32(all_ + step % 2 * kSharesBytes + warp * (kSharesBytes / kWarps));
    if (static_cast<int>(step) * kStepRows < rows_)
      __stcg(static_cast<float*>(const_cast<void*>(ptx::mad_wide(step, step_bytes_, sums_))), sum);
  }

 private:
  // Of this thread's value, which is value t % 4 of lane t / 4 % 32 in the accumulators of half t / 128.
  __device__ __forceinline__ static int row() { return threadIdx.x / 16 % 8 + threadIdx.x / 2 % 2 * 8; }
  __device__ __forceinline__ static int rank() {
    return threadIdx.x / 128 * 8 + threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2;
  }

  const uint32_t own_;
  const uint32_t all_;
  const int rows_;
  float* const sums_;
  const uint32_t step_bytes_;
};

}  // namespace turnout::gemm::thin
