// Where a finished tile waits for its epilogue, so that the accumulators are free for the next tile at once.
//
// A warp owns 16 rows of a tile. It rounds them to 16 bits and puts the first 128 columns into its own
// staging memory; the other 128 wait in registers. Reading them back gives each lane 8 consecutive columns, a
// "chunk", so global accesses are 16 bytes wide and stop at any row. No other warp is involved, so no barrier
// is, unless the result is stored transposed: a line of memory then holds the rows of a whole warpgroup.
// Whole lines are stored with the streaming hint, which leaves L2 to the operands.
#pragma once

#include "cuda/packed.cuh"
#include "cuda/ptx/memory.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace turnout::gemm::sm90 {

inline constexpr int kHalfColumns = kNarrowTileN;

// Value 4j + 2h + i of lane l is row 8h + l / 4, column 8j + 2 (l % 4) + i.
template <int kColumns>
struct Accumulators {
  float values[kColumns / 2];
};

// A warp's share of a tile.
struct Strip {
  int row;
  int rows;  // that exist: may be more than the strip has, or none
  int column;
  int group;
};

__device__ __forceinline__ Strip strip_of(const Tile& tile, int warp) {
  return {tile.m + warp * kWarpRows, tile.height - warp * kWarpRows, tile.n, tile.group};
}

// The routing weights of a strip's rows.
class RowWeights {
 public:
  __device__ __forceinline__ void load(const RowSlots& slots, const Strip& strip) {
    const int row = lane_index() % kWarpRows;
    weight_ = strip.group >= 0 && row < strip.rows ? slots.weight(strip.row + row) : 1.0F;
  }

  // For the whole warp.
  __device__ __forceinline__ float of(int row) const { return __shfl_sync(kAllLanes, weight_, row); }

 private:
  float weight_ = 1.0F;  // of row l % 16
};

template <typename T>
class StagingBuffer {
 public:
  __device__ __forceinline__ explicit StagingBuffer(int warp)
      : StagingBuffer(warp, ptx::shared_address(shared_memory().staging[warp])) {}
  __device__ __forceinline__ StagingBuffer(int warp, uint32_t address) : warp_(warp), address_(address) {}

  // Free for other uses between the last read of one tile and put() of the next.
  __device__ __forceinline__ uint32_t address() const { return address_; }

  template <int kColumns>
  __device__ __forceinline__ void put(const Accumulators<kColumns>& accumulators, bool transposed) {
    pack(accumulators.values);
    stage_held(transposed);
    if constexpr (kColumns > kHalfColumns) pack(accumulators.values + kHalfColumns / 2);
  }

  // Replaces the half in staging memory with the one in registers.
  __device__ __forceinline__ void stage_held(bool transposed) const {
    const int lane = lane_index();
    synchronize(transposed);
    if (transposed) {
      const uint32_t address = transposed_address(warp_ % 4, lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
      for (int i = 0; i < 8; ++i) store_matrices<true>(address + i * 16 * 32, i);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) store_matrices<false>(address_of(lane % 16, 2 * i + lane / 16), i);
    }
    synchronize(transposed);
  }

  // Once a row has been read, it can hold 16 terms of a sum.
  __device__ __forceinline__ void leave_term(int row, int index, float term) const {
    __syncwarp();
    ptx::st_shared_f32(address_of(row, 0) + 4 * index, term);
  }
  __device__ __forceinline__ float sum_of_terms(int row) const {
    __syncwarp();
    float terms[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) cuda::unpack_vector<float>(read(row, i), terms[i]);
    const auto column = [&](int j) { return (terms[0][j] + terms[2][j]) + (terms[1][j] + terms[3][j]); };
    return (column(0) + column(2)) + (column(1) + column(3));
  }

  __device__ __forceinline__ uint4 read(int row, int chunk) const {
    return ptx::ld_shared_v4(address_of(row, chunk));
  }

  // Rows 8 * part to 8 * part + 7 of the warpgroup's 64, from a half that was staged transposed.
  __device__ __forceinline__ uint4 read_transposed(int column, int part) const {
    return ptx::ld_shared_v4(transposed_address(part / 2, column, part % 2));
  }
  __device__ __forceinline__ int warp_in_group() const { return warp_ % 4; }

 private:
  __device__ __forceinline__ void synchronize(bool whole_group) const {
    whole_group ? __barrier_sync_count(1 + warp_ / 4, 4 * kWarpSize) : __syncwarp();
  }
  __device__ __forceinline__ uint32_t address_of(int row, int chunk) const {
    return address_ + row * kStagingRowBytes + chunk * 16;
  }
  // In the buffer of one of the group's warps. It is skewed and swizzled against bank conflicts.
  __device__ __forceinline__ uint32_t transposed_address(int owner, int column, int part) const {
    constexpr int kBufferBytes = kWarpRows * kStagingRowBytes;
    return address_ + (owner - warp_ % 4) * kBufferBytes + (owner + column) * 32 +
           (part ^ (column >> 2 & 1)) * 16;
  }

  __device__ __forceinline__ void pack(const float* accumulators) {
#pragma unroll
    for (int i = 0; i < 32; ++i) held_[i] = cuda::pack_pair<T>(accumulators[2 * i], accumulators[2 * i + 1]);
  }

  template <bool kTranspose>
  __device__ __forceinline__ void store_matrices(uint32_t address, int i) const {
    ptx::stmatrix_x4<kTranspose>(address, held_[4 * i], held_[4 * i + 1], held_[4 * i + 2], held_[4 * i + 3]);
  }

  const int warp_;
  const uint32_t address_;
  uint32_t held_[32] = {};
};

}  // namespace turnout::gemm::sm90
