// A block's shared memory, and the two pipelines through which its warps hand each other tiles and operands.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/device/pipeline_state.cuh"
#include "gemm/sm90/params.h"

namespace turnout::gemm::sm90 {

using cuda::kBoxBytes;
using cuda::kBoxSide;

inline constexpr int kGatherWarps = 2;  // they gather the rows of A, or the scales
inline constexpr int kConsumerWarps = kTileM / kWarpRows;
inline constexpr int kBoxesOfA = kTileM / kBoxSide;
inline constexpr int kMaxStages = kOperandBoxes / (kBoxesOfA + kNarrowTileN / kBoxSide);
inline constexpr int kStagingRowBytes = 256 + 16;  // padded against bank conflicts

struct alignas(16) Tile {
  static constexpr int32_t kNoMore = -1;

  int32_t steps;   // along K: at least one, or kNoMore after the last tile
  int32_t height;  // rows that exist; none if the block only keeps in step with its partner
  int32_t m;       // first row of D; except in a wgrad, it counts from the start of the buffer
  int32_t n;
  int32_t group;  // -1 for rows outside the groups
  int32_t begin;  // the group's rows
  int32_t end;
  Shared shared;
};

struct SharedMemory {
  alignas(1024) char operands[kOperandBoxes][kBoxBytes];
  char staging[kConsumerWarps][kWarpRows * kStagingRowBytes];
  Tile tiles[kMaxTilesAhead];
  uint64_t stage_full[kMaxStages];
  uint64_t stage_empty[kMaxStages];  // counts the consumers of both blocks: either block's loads may fill it
  uint64_t tile_full[kMaxTilesAhead];
  uint64_t tile_empty[kMaxTilesAhead];  // the first block's counts the readers of both
};

__device__ __forceinline__ SharedMemory& shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<SharedMemory*>(dynamic_shared);
}

// Whether the tile has columns in its second half.
__device__ __forceinline__ bool is_wide(const Params& params, int n) {
  return params.tiling.tile_n == kWideTileN && params.n - n > kNarrowTileN;
}

// The warp that drives TMA reads the queue of tiles, unless it fills it.
__device__ __forceinline__ void initialize_barriers(const Params& params, bool loader_reads_tiles) {
  SharedMemory& shared = shared_memory();
  const int gather_warps = params.gathered || params.scaled ? kGatherWarps : 0;
  for (int i = 0; i < kMaxStages; ++i) {
    ptx::mbarrier_init(ptx::shared_address(&shared.stage_full[i]), 1 + 32 * gather_warps);
    ptx::mbarrier_init(ptx::shared_address(&shared.stage_empty[i]), kConsumerWarps * params.tiling.cluster);
  }
  for (int i = 0; i < kMaxTilesAhead; ++i) {
    ptx::mbarrier_init(ptx::shared_address(&shared.tile_full[i]), 1);
    ptx::mbarrier_init(
        ptx::shared_address(&shared.tile_empty[i]),
        (kConsumerWarps + gather_warps + (loader_reads_tiles ? 1 : 0)) * params.tiling.cluster);
  }
  ptx::fence_mbarrier_init();
}

// A warp's place in the pipeline of stages. A stage holds one K step: the boxes of A, then those of B.
class StagePipeline {
 public:
  __device__ __forceinline__ explicit StagePipeline(const Params& params)
      : params_(params), state_(params.tiling.stages) {}

  __device__ __forceinline__ int index() const { return state_.index(); }
  __device__ __forceinline__ uint32_t box(int box) const {
    return ptx::shared_address(shared_memory().operands) + offset_ + box * kBoxBytes;
  }
  __device__ __forceinline__ uint32_t full_barrier() const {
    return state_.barrier(shared_memory().stage_full);
  }

  __device__ __forceinline__ void wait_until_full() const { state_.wait(shared_memory().stage_full); }
  __device__ __forceinline__ void wait_until_empty() const {
    state_.wait_for_last_phase(shared_memory().stage_empty);
  }
  __device__ __forceinline__ void release(int stage) const {
    ptx::mbarrier_arrive_if(
        lane_index() < params_.tiling.cluster,
        ptx::mapa(ptx::shared_address(&shared_memory().stage_empty[stage]), lane_index()));
  }
  // For a consumer with no rows in a tile.
  __device__ __forceinline__ void pass(int steps) {
    for (int step = 0; step < steps; ++step, advance()) {
      wait_until_full();
      release(index());
    }
  }
  __device__ __forceinline__ void advance() {
    offset_ += (kTileM + params_.tiling.tile_n) * (kBoxBytes / kBoxSide);
    if (state_.advance()) offset_ = 0;
  }

 private:
  const Params& params_;
  PipelineState state_;
  uint32_t offset_ = 0;  // of the stage, in bytes
};

// A warp's place in the queue of tiles, which the first block's scheduler fills for the whole cluster.
class TileQueue {
 public:
  __device__ __forceinline__ explicit TileQueue(const Params& params)
      : params_(params), state_(params.tiling.tiles_ahead) {}

  __device__ __forceinline__ void wait_until_empty() const {
    state_.wait_for_last_phase(shared_memory().tile_empty);
  }
  // Lane r gives the tile of block r.
  __device__ __forceinline__ void publish(const Tile& tile) {
    if (params_.tiling.cluster == 1) {  // st.async is an illegal instruction outside a cluster
      if (lane_index() == 0) shared_memory().tiles[state_.index()] = tile;
      state_.arrive_once(shared_memory().tile_full);
    } else if (lane_index() < params_.tiling.cluster) {
      const uint32_t barrier = ptx::mapa(state_.barrier(shared_memory().tile_full), lane_index());
      const uint32_t target =
          ptx::mapa(ptx::shared_address(&shared_memory().tiles[state_.index()]), lane_index());
      ptx::mbarrier_arrive_expect_tx(barrier, sizeof(Tile));
      ptx::st_async(target, {tile.steps, tile.height, tile.m, tile.n}, barrier);
      ptx::st_async(target + 16, {tile.group, tile.begin, tile.end, static_cast<int>(tile.shared)}, barrier);
    }
    state_.advance();
  }

  __device__ __forceinline__ Tile wait() const {
    state_.wait(shared_memory().tile_full);
    const Tile tile =
        lane_index() == 0 ? shared_memory().tiles[state_.index()] : Tile{};  // the lane that releases it
    return {uniform(tile.steps), uniform(tile.height),
            uniform(tile.m),     uniform(tile.n),
            uniform(tile.group), uniform(tile.begin),
            uniform(tile.end),   static_cast<Shared>(uniform(static_cast<int>(tile.shared)))};
  }
  // Once the tile is done, so that no block holds more than tiles_ahead.
  __device__ __forceinline__ void release() {
    ptx::mbarrier_arrive_if(lane_index() == 0, ptx::mapa(state_.barrier(shared_memory().tile_empty), 0));
    state_.advance();
  }

  // Calls body(tile) for those of the next product.
  template <typename Body>
  __device__ __forceinline__ void for_each(Body&& body) {
    for (;; release()) {
      const Tile tile = wait();
      if (tile.steps == Tile::kNoMore) break;
      body(tile);
    }
    // A cluster runs one product, and its first block may be about to leave.
    if (params_.tiling.cluster == 1) release();
  }

 private:
  const Params& params_;
  PipelineState state_;
};

}  // namespace turnout::gemm::sm90
