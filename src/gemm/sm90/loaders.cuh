// The warps that fill the stages: one drives TMA, and two gather the rows of A, which TMA cannot do.
// Rows past the end of a group arrive as zeros, so that a sum over rows never meets the next group's values.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/tma.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace turnout::gemm::sm90 {

__device__ __forceinline__ void prefetch_maps(const Params& params) {
  if (!params.gathered) ptx::prefetch_tensormap(params.a_map);
  ptx::prefetch_tensormap(params.b_maps[0]);
  if (params.split_k || params.paired_gates) ptx::prefetch_tensormap(params.b_maps[1]);
  if (params.adapter_steps == 0) return;
  ptx::prefetch_tensormap(params.adapter_a_map);
  ptx::prefetch_tensormap(params.adapter_b_map);
}

// A box from `row` on and cut off at `end`, in a map made by map_ragged_rows.
__device__ __forceinline__ int4 ragged_box(int end, int row, int column) {
  return {column, cuda::kRaggedExtent - end + row, end, cuda::kRaggedExtent};
}

// Where a step lies along K: in which weight, in that weight, and in A.
struct StepAlongK {
  int part;
  int in_weight;
  int in_a;

  __device__ __forceinline__ StepAlongK(const Params& params, const Tile& tile, int step) {
    part = params.split_k && 2 * step >= tile.steps ? 1 : 0;
    in_weight = (step - part * (tile.steps >> 1)) * kTileK;
    in_a = part * params.fixed + in_weight;
  }
};

// Which boxes of a stage a block loads, as bits. Of an operand that the cluster shares, each block loads
// every other box for both.
struct BoxDuties {
  uint32_t alone;
  uint32_t for_both;
  uint32_t bytes;  // that arrive here, from either block

  __device__ __forceinline__ BoxDuties(const Params& params, const Tile& tile) {
    const uint32_t of_a = params.gathered || tile.height == 0 ? 0 : (tile.height > kBoxSide ? 0b11 : 0b01);
    const uint32_t of_b = (tile.height == 0 ? 0 : (is_wide(params, tile.n) ? 0b1111 : 0b0011)) << kBoxesOfA;
    const uint32_t shared = tile.shared == Shared::kA ? of_a : (tile.shared == Shared::kB ? of_b : 0);
    alone = (of_a | of_b) & ~shared;
    for_both = shared & (0b010101 << ptx::cluster_ctarank());
    bytes = __popc(of_a | of_b) * kBoxBytes;
  }

  __device__ __forceinline__ void load(const StagePipeline& stage, int box, const cuda::TensorMap& map,
                                       auto at) const {
    if ((alone >> box & 1) != 0) ptx::tma_load(stage.box(box), map, at, stage.full_barrier());
    if ((for_both >> box & 1) != 0)
      ptx::tma_load_multicast(stage.box(box), map, at, stage.full_barrier(), 0b11);
  }
};

// kStreams says that A is gathered, and that no other block is likely to want the same weights.
template <bool kWgrad, bool kBKMajor, bool kStreams>
__device__ __forceinline__ void load_step(const Params& params, const Tile& tile, const BoxDuties& duties,
                                          int step, const StagePipeline& stage) {
  ptx::mbarrier_arrive_expect_tx(stage.full_barrier(), duties.bytes);
  const StepAlongK k(params, tile, step);
  // A box of a wgrad's operand, from its line `line` on.
  const auto summed_box = [&](int line) {
    if constexpr (kBKMajor) {
      return int3{tile.begin == tile.end ? -kTileK : tile.begin / 2 + step * kTileK, line, 0};
    } else {
      return ragged_box(tile.end, tile.begin + step * kTileK, line);
    }
  };
#pragma unroll
  for (int box = 0; box < (kStreams ? kNarrowTileN : kWideTileN) / kBoxSide; ++box) {
    const bool paired = !kWgrad && params.paired_gates;
    const int n = paired ? tile.n / 2 + box / 2 * kBoxSide : tile.n + box * kBoxSide;
    if constexpr (kWgrad) {
      duties.load(stage, kBoxesOfA + box, params.b_maps[0], summed_box(n));
    } else {
      const int3 at = kBKMajor ? int3{k.in_weight, n, tile.group} : int3{n, k.in_weight, tile.group};
      const cuda::TensorMap& map = params.b_maps[paired ? box % 2 : k.part];
      if constexpr (kStreams) {
        ptx::tma_load_streaming(stage.box(kBoxesOfA + box), map, at, stage.full_barrier());
      } else {
        duties.load(stage, kBoxesOfA + box, map, at);
      }
    }
  }
#pragma unroll
  for (int box = 0; box < (kStreams ? 0 : kBoxesOfA); ++box) {
    const int m = tile.m + box * kBoxSide;
    if constexpr (kWgrad) {
      duties.load(stage, box, params.a_map, summed_box(m));
    } else {
      duties.load(stage, box, params.a_map, ragged_box(tile.end, m, k.in_a));
    }
  }
}

// Its operands are small, so each block of a cluster loads all that it needs.
__device__ __forceinline__ void load_adapter_step(const Params& params, const Tile& tile, int step,
                                                  const StagePipeline& stage) {
  const int boxes_of_a = ceil_div(tile.height, kBoxSide);
  const int boxes_of_b =
      tile.height == 0 ? 0 : (is_wide(params, tile.n) ? kWideTileN : kNarrowTileN) / kBoxSide;
  ptx::mbarrier_arrive_expect_tx(
      stage.full_barrier(),
      boxes_of_a * kBoxBytes + boxes_of_b * params.adapter_box_rows() * (kBoxBytes / kBoxSide));
#pragma unroll 1
  for (int box = 0; box < boxes_of_b; ++box) {
    const int n = params.paired_gates ? tile.n / 2 + box / 2 * kBoxSide + box % 2 * params.gate_columns
                                      : tile.n + box * kBoxSide;
    ptx::tma_load(stage.box(kBoxesOfA + box), params.adapter_b_map, int3{n, step * kTileK, tile.group},
                  stage.full_barrier());
  }
#pragma unroll 1
  for (int box = 0; box < boxes_of_a; ++box) {
    ptx::tma_load(stage.box(box), params.adapter_a_map,
                  ragged_box(tile.end, tile.m + box * kBoxSide, step * kTileK), stage.full_barrier());
  }
}

template <bool kWgrad, bool kBKMajor, bool kStreams = false>
__device__ __forceinline__ void load_tile(const Params& params, const Tile& tile, StagePipeline& stage) {
  const BoxDuties duties(params, tile);
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step, stage.advance()) {
    stage.wait_until_empty();
    if (ptx::elect_sync()) load_step<kWgrad, kBKMajor, kStreams>(params, tile, duties, step, stage);
  }
#pragma unroll 1
  for (int step = 0; !kWgrad && step < params.adapter_steps; ++step, stage.advance()) {
    stage.wait_until_empty();
    if (ptx::elect_sync()) load_adapter_step(params, tile, step, stage);
  }
}

template <bool kWgrad, bool kBKMajor>
__device__ __forceinline__ void load_by_tma(const Params& params) {
  StagePipeline stage(params);
  TileQueue(params).for_each([&](const Tile& tile) { load_tile<kWgrad, kBKMajor>(params, tile, stage); });
}

// In a box, eight lanes copy a row, so a lane copies a chunk of rows l / 8 + 4i for each i.
inline constexpr int kRowsPerLane = kBoxSide / 4;

// The slots of a box's rows, -1 past the end of the group, or their tokens. The eight lanes of a row hold two
// each of their sixteen.
struct BoxRows {
  uint32_t held[2];

  // With kInOrder, the rows are sorted already.
  template <bool kInOrder = false>
  __device__ __forceinline__ static BoxRows slots(const Params& params, int first_row, int end) {
    BoxRows box;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 32 * half + lane_index() % 8 * 4 + lane_index() / 8;
      box.held[half] = row < end ? (kInOrder ? row : params.slots.order[row]) : -1;
    }
    return box;
  }

  __device__ __forceinline__ BoxRows tokens(const Params& params) const {
    const auto token_of = [&](uint32_t slot) {
      return slot == UINT32_MAX ? slot : slot / static_cast<uint32_t>(params.slots.k);
    };
    return {{token_of(held[0]), token_of(held[1])}};
  }

  // For the whole warp.
  __device__ __forceinline__ uint32_t operator[](int i) const {
    return __shfl_sync(kAllLanes, held[i / 8], i % 8, 8);
  }
};

// A lane's 16-byte chunks of a box of 64 tokens, from a column on. They are swizzled as TMA would.
class BoxChunks {
 public:
  __device__ __forceinline__ BoxChunks(const Matrix& source, int first_column)
      : start_(static_cast<const uint16_t*>(source.data) + first_column + 8 * chunk()),
        row_bytes_(static_cast<uint32_t>(2 * source.row_stride)),
        exist_(first_column + 8 * chunk() < source.cols) {}

  __device__ __forceinline__ static int row(int i) { return lane_index() / 8 + 4 * i; }
  // Whether the source has this lane's columns.
  __device__ __forceinline__ bool exist() const { return exist_; }
  __device__ __forceinline__ const void* source(uint32_t token) const {
    return ptx::mad_wide(token, row_bytes_, start_);
  }
  __device__ __forceinline__ static uint32_t target(uint32_t box, int i) {
    return box + row(i % 2) * 128 + (chunk() ^ row(i % 2)) * 16 + i / 2 * 1024;
  }

 private:
  __device__ __forceinline__ static int chunk() { return lane_index() % 8; }

  const uint16_t* start_;
  uint32_t row_bytes_;
  bool exist_;
};

// A warp fills one box of A in every stage. The barrier, on which each lane arrives once its copies have
// landed, is all that orders them before the wgmmas.
template <bool kFewRows = false, bool kInOrder = false>
__device__ __forceinline__ void gather_tile(const Params& params, const Tile& tile, int box,
                                            StagePipeline& stage) {
  const bool needed = box * kBoxSide < tile.height;
  const BoxRows slots = BoxRows::slots<kInOrder>(params, tile.m + box * kBoxSide, tile.end);
  const BoxRows rows = kInOrder ? slots : slots.tokens(params);
  uint32_t tokens[kRowsPerLane];
#pragma unroll
  for (int i = 0; i < kRowsPerLane; ++i) tokens[i] = rows[i];
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step, stage.advance()) {
    const BoxChunks chunks(params.gathered, StepAlongK(params, tile, step).in_a);
    const uint32_t token_limit = chunks.exist() ? INT32_MAX : 0;
    stage.wait_until_empty();
#pragma unroll
    for (int i = 0; i < kRowsPerLane && needed; ++i) {
      if (kFewRows && i > 0 && (i & (i - 1)) == 0 && 4 * i >= tile.height - box * kBoxSide) break;
      ptx::cp_async_or_zero(chunks.target(stage.box(box), i), chunks.source(tokens[i]),
                            tokens[i] < token_limit);
    }
    ptx::cp_async_mbarrier_arrive_noinc(stage.full_barrier());
  }
  // An adapter's rows are sorted, and come by TMA.
#pragma unroll 1
  for (int step = 0; step < params.adapter_steps; ++step, stage.advance()) {
    stage.wait_until_empty();
    ptx::cp_async_mbarrier_arrive_noinc(stage.full_barrier());
  }
}

// In a wgrad each step has other rows. A load of their slots returns only after the copies that were issued
// before it, so it is made several steps ahead, or no two steps would be in flight at once.
__device__ __forceinline__ void gather_wgrad_tile(const Params& params, const Tile& tile, int box,
                                                  StagePipeline& stage) {
  constexpr int kAhead = 4;
  const bool needed = box * kBoxSide < tile.height;
  const BoxChunks chunks(params.gathered, tile.m + box * kBoxSide);
  BoxRows slots[kAhead] = {};
#pragma unroll 1
  for (int first = -kAhead; first < tile.steps; first += kAhead) {
    BoxRows tokens[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      tokens[i] = slots[i].tokens(params);
      slots[i] = BoxRows::slots(params, tile.begin + (first + kAhead + i) * kTileK, tile.end);
    }
#pragma unroll 1
    for (int step = max(first, 0); step < min(first + kAhead, tile.steps); ++step, stage.advance()) {
      // With an address of its own, no copy waits for the one before it to have read its registers.
      const void* sources[kRowsPerLane];
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) sources[i] = chunks.source(tokens[0][i]);
      const int rows = chunks.exist() ? tile.end - tile.begin - step * kTileK - chunks.row(0) : 0;
      stage.wait_until_empty();
#pragma unroll
      for (int i = 0; i < kRowsPerLane && needed; ++i)
        ptx::cp_async_or_zero(chunks.target(stage.box(box), i), sources[i], 4 * i < rows);
      ptx::cp_async_mbarrier_arrive_noinc(stage.full_barrier());
#pragma unroll
      for (int i = 1; i < kAhead; ++i) tokens[i - 1] = tokens[i];
    }
  }
}

template <bool kWgrad>
__device__ __forceinline__ void load_by_gather(const Params& params, int box) {
  StagePipeline stage(params);
  TileQueue(params).for_each([&](const Tile& tile) {
    if constexpr (kWgrad) {
      gather_wgrad_tile(params, tile, box, stage);
    } else {
      gather_tile(params, tile, box, stage);
    }
  });
}

}  // namespace turnout::gemm::sm90
