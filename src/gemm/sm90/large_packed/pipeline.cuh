// The kernel's argument, and how it divides the main kernel's shared memory.
//
// A *step* along the sum is 16 KiB of codes: a quad of each of 256 lines in an fprop, and 256 elements of as
// many lines as a quad has elements in a dgrad. So it is 128 terms of 4-bit weights, or 64 of 8-bit ones.
#pragma once

#include "gemm/device/packed/scale_table.cuh"
#include "gemm/sm90/staging.cuh"

namespace turnout::gemm::sm90::large_packed {

inline constexpr int kEpilogueWarps = 4;
inline constexpr int kWarps = kConsumerWarps + kEpilogueWarps + 2 + kGatherWarps;
inline constexpr int kCodeBytes = kWideTileN * packed::kQuadBytes;
inline constexpr int kRowBytes = kBoxesOfA * kBoxBytes;  // for 64 terms
inline constexpr int kMostStepTerms = 128;

// The weights come in one or two *parts*: the gates and the ups of an fprop, or the halves of a dgrad's sum.
struct Launch {
  Params product;  // whose b_maps hold the codes of each part
  packed::WeightScales scales[2];
  int32_t first_lines[2];  // of each part, among its scales'
  int32_t lines;           // of a part
  int32_t elements;        // of a line
  int32_t steps;           // of a part
  int32_t step_terms;
  Segment adapter;
  bool keeps_powers;  // as packed::Mantissa says, in an fprop

  __device__ __forceinline__ int summed_parts() const { return product.split_k ? 2 : 1; }
  __device__ __forceinline__ const quant::Format& format() const { return scales[0].format; }
};

// A stage has this much room for scales, for each 64 terms: an fprop's StepScales, or a dgrad's TermTable.
inline constexpr int kScaleBytes = 2048 + 16;
using StepScales = packed::ScaleTable<kWideTileN, 2>;
static_assert(StepScales::kBytes <= kScaleBytes);

// In place of SharedMemory::operands.
struct Memory {
  char stages[3 * (kCodeBytes + 2 * kRowBytes)];
  char second_staging[kTileM * kStagingRowBytes];  // a whole tile waits for its epilogue
  char scales[3 * 2 * kScaleBytes];
  uint64_t may_begin[2];  // a turn, for each warpgroup
  uint64_t staging_full[1];
  uint64_t staging_empty[1];
};
static_assert(sizeof(Memory) <= sizeof(SharedMemory::operands));

__device__ __forceinline__ Memory& memory() { return *reinterpret_cast<Memory*>(shared_memory().operands); }

// Of a row of the tile, in one half of its columns.
__device__ __forceinline__ uint32_t staging_address(int half, int row) {
  return ptx::shared_address(half == 0 ? shared_memory().staging[0] : memory().second_staging) +
         row * kStagingRowBytes;
}

__device__ __forceinline__ void initialize_pipelines(const Launch& launch, bool dgrad) {
  SharedMemory& shared = shared_memory();
  const int helpers = dgrad || launch.product.gathered ? kGatherWarps : 0;
  const auto initialize = [](auto& barriers, int arrivals) {
    if (lane_index() < sizeof(barriers) / sizeof(uint64_t))
      ptx::mbarrier_init(ptx::shared_address(&barriers[lane_index()]), arrivals);
  };
  initialize(shared.stage_full, 1 + kWarpSize * (dgrad ? launch.step_terms / kTileK : helpers + 1));
  initialize(shared.stage_empty, kConsumerWarps);
  initialize(shared.tile_full, 1);
  initialize(shared.tile_empty, kConsumerWarps + kEpilogueWarps + 1 + helpers);
  initialize(memory().may_begin, kConsumerWarps / 2);
  initialize(memory().staging_full, kConsumerWarps * kWarpSize);
  initialize(memory().staging_empty, kEpilogueWarps * kWarpSize);
  ptx::fence_mbarrier_init();
}

// A warp's place in the pipeline of steps. A stage holds the codes, and then the rows for each 64 terms.
class Stages {
 public:
  __device__ __forceinline__ explicit Stages(int step_terms)
      : runs_(step_terms / kTileK), state_(step_terms == kMostStepTerms ? 3 : 4) {}

  __device__ __forceinline__ uint32_t codes() const {
    return ptx::shared_address(memory().stages) + state_.index() * (kCodeBytes + runs_ * kRowBytes);
  }
  __device__ __forceinline__ uint32_t rows(int run = 0) const {
    return codes() + kCodeBytes + run * kRowBytes;
  }
  __device__ __forceinline__ uint32_t scales() const {
    return ptx::shared_address(memory().scales) + state_.index() * runs_ * kScaleBytes;
  }
  __device__ __forceinline__ uint32_t full_barrier() const {
    return state_.barrier(shared_memory().stage_full);
  }
  __device__ __forceinline__ uint32_t empty_barrier() const {
    return state_.barrier(shared_memory().stage_empty);
  }

  __device__ __forceinline__ void wait_until_full() const { state_.wait(shared_memory().stage_full); }
  __device__ __forceinline__ void wait_until_empty() const {
    state_.wait_for_last_phase(shared_memory().stage_empty);
  }
  __device__ __forceinline__ void advance() { state_.advance(); }

 private:
  const int runs_;  // of 64 terms
  PipelineState state_;
};

// The 32 columns of a consumer warp.
struct WarpColumns {
  int part;   // of an fprop
  int first;  // within that part
  int count;  // that exist: may be more than the warp has, or none

  __device__ __forceinline__ WarpColumns(const Params& params, const Tile& tile, int warp)
      : part(params.paired_gates ? warp / 2 % 2 : 0),
        first(params.paired_gates ? tile.n / 2 + warp / 4 * kBoxSide + warp % 2 * kWarpSize
                                  : tile.n + warp * kWarpSize),
        count(tile.group < 0 ? 0 : (params.paired_gates ? params.gate_columns : params.n) - first) {}

  // In p. One that does not exist gives column 0.
  __device__ __forceinline__ int index(const Params& params, int column) const {
    return column < count ? part * params.gate_columns + first + column : 0;
  }
};

// Gives its place in the queue back at once.
__device__ __forceinline__ Tile next_tile(TileQueue& tiles) {
  const Tile tile = tiles.wait();
  tiles.release();
  return tile;
}

// Rows outside the groups take no steps, and come out as zeros.
__device__ __forceinline__ int parts_of(const Launch& launch, const Tile& tile) {
  return tile.group < 0 ? 0 : launch.summed_parts();
}

template <typename T, bool kDgrad>
void launch_kernel(void* stream, const Launch& launch, Finish finish);

// `out` has whole quads, and zeros past the end of x's rows.
void reorder_rows(void* stream, const Matrix& x, const GroupSummary* only_groups, int bits,
                  const Matrix& out);

}  // namespace turnout::gemm::sm90::large_packed
