// The kernel's argument, a block's shared memory, and the pipelines through which its warps hand each other
// tiles and steps.
#pragma once

#include "cuda/tensor_map.h"
#include "gemm/device/packed/epilogue.cuh"
#include "gemm/device/pipeline_state.cuh"
#include "gemm/one_token.h"

namespace turnout::gemm::packed::sm90 {

inline constexpr int kConsumerWarps = 8;
inline constexpr int kRowWarps = 4;
inline constexpr int kEpilogueWarps = kChannels / kWarpSize;
inline constexpr int kWarps = kConsumerWarps + kRowWarps + kEpilogueWarps + 2;
inline constexpr int kMaxStages = 8;
inline constexpr int kMaxTilesAhead = 8;
inline constexpr int kLowRows = 8;
inline constexpr int kMiddleRows = 16;
inline constexpr int kMostTileRows = 32;

struct Launch {
  cuda::TensorMap maps[2][2];  // of each product's codes, for each half
  Params products[2];
  bool whole_lines[2];
  int32_t run_lengths[2];  // how many tiles, side by side, a block draws at once
  bool rounds_rows[2];
  bool keeps_powers;  // as Mantissa says, in low tiles
  int32_t product_count;
  int32_t tile_rows;
  int32_t stages;
  int32_t first_stage;  // where in shared memory
  int32_t stage_bytes;
  int32_t rows_offset;  // in a stage
  int32_t tiles_ahead;  // that a block may hold at once
  // One token takes a launch for each product, with a block for each run of a slot's tiles.
  TokenSlots token;
  Matrix token_out;    // in the second, in words of 16 bytes
  uint32_t* arrivals;  // for each run of the second, which the first zeroes
  int32_t runs;

  __device__ __forceinline__ bool has_one_token() const { return arrivals != nullptr; }
  __host__ __device__ __forceinline__ const GroupTable& groups() const { return products[0].groups; }
};

__device__ __forceinline__ int steps_of(int quads) { return (quads + 1) >> 1; }

struct Job {
  Tile tile;  // has no rows after the last
  int product;
  int group_rows;
  int quads;
};

// Eight rows of a step of x, in runs of 64 elements that have the 128-byte swizzle. Chunk c of a row holds
// pair c % n of four pieces' elements, where a piece has n pairs: that is how four lanes hold the weights.
template <typename Sizes>
using EightRows = uint4[Sizes::kStepElements / 64][8][8];

// It is followed by a table of zero points, if there are any, and by the rows of x.
template <typename Sizes>
struct Stage {
  uint4 codes[kLines][kPiecesPerStep];  // as TMA swizzles them
  uint8_t scales[StepScales<Sizes::kBits>::kBytes];

  static constexpr int bytes(int tile_rows, bool has_zero_points) {
    return sizeof(Stage) + (has_zero_points ? sizeof(scales) : 0) + tile_rows / 8 * sizeof(EightRows<Sizes>);
  }
};

// The stages follow it.
struct SharedMemory {
  Job jobs[kMaxTilesAhead];
  uint64_t stage_full[kMaxStages];
  uint64_t stage_empty[kMaxStages];
  uint64_t job_posted[kMaxTilesAhead];
  uint64_t job_free[kMaxTilesAhead];
  uint64_t accumulators_full[1];
  uint64_t accumulators_empty[1];
  RowAccumulators accumulators[kMostTileRows];  // of which it has only the launch's tile_rows

  static constexpr int bytes(int tile_rows) {
    return round_up<int>(offsetof(SharedMemory, accumulators) + tile_rows * sizeof(RowAccumulators), 1024);
  }
};

__device__ __forceinline__ SharedMemory& shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<SharedMemory*>(dynamic_shared);
}

__device__ __forceinline__ void initialize_barriers() {
  SharedMemory& shared = shared_memory();
  const auto initialize = [](auto& barriers, int arrivals) {
    if (lane_index() < sizeof(barriers) / sizeof(uint64_t))
      ptx::mbarrier_init(ptx::shared_address(&barriers[lane_index()]), arrivals);
  };
  initialize(shared.stage_full, 2 + kWarpSize);  // the codes, the rows, and each lane that copies scales
  initialize(shared.stage_empty, kConsumerWarps);
  initialize(shared.job_posted, 1);
  initialize(shared.job_free, kWarps - 1);
  initialize(shared.accumulators_full, kConsumerWarps);
  initialize(shared.accumulators_empty, kEpilogueWarps);
  ptx::fence_mbarrier_init();
}

template <typename Sizes>
__device__ __forceinline__ Stage<Sizes>& stage_at(const Launch& launch, const PipelineState& stages) {
  char* first = reinterpret_cast<char*>(&shared_memory()) + launch.first_stage;
  return *reinterpret_cast<Stage<Sizes>*>(first + stages.index() * launch.stage_bytes);
}

template <typename Sizes>
__device__ __forceinline__ EightRows<Sizes>* rows_at(const Launch& launch, const PipelineState& stages) {
  auto* stage = reinterpret_cast<char*>(&stage_at<Sizes>(launch, stages));
  return reinterpret_cast<EightRows<Sizes>*>(stage + launch.rows_offset);
}

// Calls body(job, its product's Params).
template <typename Body>
__device__ __forceinline__ void for_each_job(const Launch& launch, Body&& body) {
  for (PipelineState jobs(launch.tiles_ahead);; jobs.advance()) {
    jobs.wait(shared_memory().job_posted);
    const Job& job = shared_memory().jobs[jobs.index()];
    if (uniform(job.tile.rows) == 0) return;
    body(job, launch.products[uniform(job.product)]);
    __syncwarp();
    jobs.arrive_once(shared_memory().job_free);
  }
}

template <typename T>
void launch_kernel(void* stream, const Launch& launch, int64_t blocks, size_t shared_bytes);

}  // namespace turnout::gemm::packed::sm90
