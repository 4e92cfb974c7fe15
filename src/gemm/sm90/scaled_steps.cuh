// The main loop of a scaled product, for a warpgroup that owns 64 rows of a tile.
//
// For each K step and each 128 columns, the tensor cores give a partial sum that is scaled and added to the
// total in float32. That also keeps the FP8 tensor cores, which add with fewer bits, to 128 terms. A
// warpgroup cannot multiply while it adds, so the other one fills that time. Whatever else comes between two
// wgmmas idles the tensor cores, so most steps run in a loop without branches, which waits for the next stage
// and reads its scales while the tensor cores run.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "gemm/sm90/scales.cuh"
#include "gemm/sm90/staging.cuh"

namespace turnout::gemm::sm90 {

using HalfTile = Accumulators<kHalfColumns>;

template <typename A, typename B, bool kBKMajor>
class ScaledSteps {
 public:
  static constexpr bool kIsFp8 = !std::is_same_v<A, BFloat16>;

  // What has passed through a shuffle is not worked out again in each step.
  __device__ __forceinline__ ScaledSteps(const Params& params, int warp)
      : params_(params),
        warpgroup_(warp / 4),
        base_(uniform(ptx::shared_address(&shared_memory()))),
        own_row_(held(4 * (warp * kWarpRows + lane_index() / 4))),
        empty_barriers_(held(ptx::mapa(base_ + offsetof(SharedMemory, stage_empty), lane_index()))),
        first_operands_(uniform(static_cast<uint32_t>(ptx::matrix_descriptor(base_, kBoxBytes)))),
        operands_(first_operands_) {}

  // The shared address of what lies at this offset of the block's memory.
  __device__ __forceinline__ uint32_t address(uint32_t offset) const { return base_ + offset; }

  // For a warpgroup with no rows in a tile.
  __device__ __forceinline__ void pass(int steps) {
    for (int step = 0; step < steps; ++step, advance()) {
      wait_until_full();
      release(index_);
    }
  }

  // meanwhile(step) runs during the last wgmmas of the first and the last step, and perhaps of others. The
  // first half of a wide tile is then up to date, and the step has not touched the second.
  template <bool kWide, typename Work>
  __device__ __forceinline__ void add(HalfTile (&totals)[2], int count, Work&& meanwhile) {
#pragma unroll 1
    for (int step = 0; step < count; ++step, advance()) {
      StepScales scales = next_scales();
      if (kWide && step > 0) {
#pragma unroll 1
        for (; (step < count - 1) & !scales.any_by_columns(); ++step) add_quickly(totals, scales);
      }
      HalfTile partial;
      if (kWide) add_half<true, 0, false>(totals[0], partial, scales, [] {});
      add_half<true, kWide, true>(totals[kWide], partial, scales, [&] { meanwhile(step); });
    }
  }

  // In fewer registers, where no scale differs within a box.
  template <bool kWide>
  __device__ __forceinline__ void add_by_boxes(HalfTile (&totals)[2], int count) {
#pragma unroll 1
    for (int step = 0; step < count; ++step, advance()) {
      const StepScales scales = next_scales();
      HalfTile partial;
      if (kWide) add_half<false, 0, false>(totals[0], partial, scales, [] {});
      add_half<false, kWide, true>(totals[kWide], partial, scales, [] {});
    }
  }

 private:
  static constexpr uint32_t kBoxUnits = kBoxBytes / 16;  // as descriptors count

  // Of a lane's two rows, and of the tile's boxes of columns.
  struct StepScales {
    float2 rows;
    uint32_t boxes[kWideTileN / kBoxSide];

    __device__ __forceinline__ bool by_columns(int half) const { return boxes[2 * half] == kScaledByColumn; }
    __device__ __forceinline__ bool any_by_columns() const {
      return max(boxes[0], boxes[2]) == kScaledByColumn;
    }
    __device__ __forceinline__ float2 of_box(int box) const {
      return {rows.x * __uint_as_float(boxes[box]), rows.y * __uint_as_float(boxes[box])};
    }
  };

  __device__ __forceinline__ static uint32_t held(uint32_t value) {
    return __shfl_sync(kAllLanes, value, lane_index());
  }

  // Of a wide tile that has a further step, whose scales it leaves.
  __device__ __forceinline__ void add_quickly(HalfTile (&totals)[2], StepScales& scales) {
    HalfTile partial;
    issue(partial, 0);
    const float2 boxes[] = {scales.of_box(0), scales.of_box(1), scales.of_box(2), scales.of_box(3)};
    wait(partial);
    add_box(totals[0], partial, 0, boxes[0]);
    add_box(totals[0], partial, 1, boxes[1]);
    issue(partial, 1);
    const int stage = index_;
    advance();
    scales = next_scales();
    wait(partial);
    release(stage);
    add_box(totals[1], partial, 0, boxes[2]);
    add_box(totals[1], partial, 1, boxes[3]);
  }

  template <bool kByColumns, int kHalf, bool kReleases, typename Work>
  __device__ __forceinline__ void add_half(HalfTile& total, HalfTile& partial, const StepScales& scales,
                                           Work&& meanwhile) {
    // The condition never holds. But unless ptxas thinks that the partial sum is added to, or a branch lies
    // between, it puts off the first half's additions and spills.
    issue(partial, kHalf, !kByColumns && kHalf > 0 && params_.tiling.stages == 0);
    meanwhile();
    const bool by_columns = kByColumns && (scales.by_columns(kHalf) & params_.column_scales);
    const float2 boxes[] = {scales.of_box(2 * kHalf), scales.of_box(2 * kHalf + 1)};
    wait(partial);
    if (by_columns)
      add_columns(total, partial, scales.rows, address(column_scales_at(index_)) + 4 * kHalf * kHalfColumns);
    if (kReleases) release(index_);
    if (by_columns) return;
    add_box(total, partial, 0, boxes[0]);
    add_box(total, partial, 1, boxes[1]);
  }

  __device__ __forceinline__ void wait_until_full() const {
    ptx::mbarrier_wait(address(offsetof(SharedMemory, stage_full)) + 8 * index_, phase_);
  }

  __device__ __forceinline__ StepScales next_scales() const {
    wait_until_full();
    const uint32_t rows = address(row_scales_at(index_)) + own_row_;
    const uint4 boxes = ptx::ld_shared_v4(address(box_scales_at(index_)));
    return {{ptx::ld_shared_f32(rows), ptx::ld_shared_f32(rows + 4 * 8)},
            {boxes.x, boxes.y, boxes.z, boxes.w}};
  }

  __device__ __forceinline__ void advance() {
    operands_ += (kTileM + params_.tiling.tile_n) * (kBoxUnits / kBoxSide);
    if (++index_ != params_.tiling.stages) return;
    index_ = 0;
    phase_ ^= 1;
    operands_ = first_operands_;
  }

  __device__ __forceinline__ void release(int stage) const {
    __syncwarp();  // all lanes have their scales
    ptx::mbarrier_arrive_if(lane_index() < params_.tiling.cluster, empty_barriers_ + 8 * stage);
  }

  // A K step is four instructions of 32 bytes along each row, or of 16 rows.
  __device__ __forceinline__ void issue(HalfTile& partial, int half, bool accumulates = false) const {
    constexpr int kAdvanceB = (kBKMajor ? 32 : 16 * 128) / 16;
    const uint64_t high = ptx::matrix_descriptor(0, 0);
    const uint32_t a = operands_ + warpgroup_ * kBoxUnits;
    const uint32_t b = operands_ + (kBoxesOfA + 2 * half) * kBoxUnits;
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if constexpr (kIsFp8) {
        ptx::wgmma_fp8<A, B>(partial.values, high | (a + 2 * k), high | (b + k * kAdvanceB),
                             accumulates || k > 0);
      } else {
        ptx::wgmma<A, true, kBKMajor>(partial.values, high | (a + 2 * k), high | (b + k * kAdvanceB),
                                      accumulates || k > 0);
      }
    }
    cute::warpgroup_commit_batch();
    __syncwarp();  // or ptxas would move what follows between two wgmmas
  }

  __device__ __forceinline__ static void wait(HalfTile& partial) {
    cute::warpgroup_wait<0>();
    ptx::pin(partial.values);
  }

  __device__ __forceinline__ static void add_box(HalfTile& total, const HalfTile& partial, int box,
                                                 float2 rows) {
#pragma unroll
    for (int i = box * kBoxSide / 2; i < (box + 1) * kBoxSide / 2; ++i) {
      total.values[i] = fmaf(partial.values[i], i % 4 < 2 ? rows.x : rows.y, total.values[i]);
      cute::warpgroup_fence_operand(total.values[i]);
    }
  }

  __device__ __forceinline__ static void add_columns(HalfTile& total, const HalfTile& partial, float2 rows,
                                                     uint32_t column_scales) {
#pragma unroll
    for (int j = 0; j < kHalfColumns / 16; ++j) {
      float columns[4];
      cuda::unpack_vector<float>(ptx::ld_shared_v4(column_scales + (4 * j + lane_index() % 4) * 16), columns);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scale = (i % 4 < 2 ? rows.x : rows.y) * columns[i / 4 * 2 + i % 2];
        total.values[8 * j + i] = fmaf(partial.values[8 * j + i], scale, total.values[8 * j + i]);
      }
    }
    ptx::pin(total.values);
  }

  const Params& params_;
  const int warpgroup_;
  const uint32_t base_;
  const uint32_t own_row_;         // in bytes, among a stage's scales
  const uint32_t empty_barriers_;  // those of block l of the cluster
  const uint32_t first_operands_;
  uint32_t operands_;  // the low word of the stage's descriptor
  int index_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace turnout::gemm::sm90
