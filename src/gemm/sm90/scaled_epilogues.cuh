// What becomes of a scaled product's tile once a warp has rounded its 16 rows and staged them in shared
// memory. It is stored at once, or worked off by an epilogue, which has
//   prepare(strip)       when a tile begins, while the pieces of the one before are still to come;
//   begin(strip, wide)   when that tile ends;
//   run_piece(staging)   for as long as any of its `pieces` is left.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "gemm/quantizing_epilogue.h"
#include "gemm/sm90/scales.cuh"
#include "gemm/sm90/staging.cuh"

namespace turnout::gemm::sm90 {

// Of 8 columns. The boxes are swizzled as TMA wants them.
__device__ __forceinline__ uint32_t staged_chunk(uint32_t staging, uint32_t row, uint32_t chunk) {
  return staging + chunk / 8 * kResultBoxBytes + row * 128 + ((chunk ^ row) % 8) * 16;
}

template <typename T>
__device__ __forceinline__ void stage_results(const Accumulators<kHalfColumns>& accumulators,
                                              uint32_t staging) {
  const int lane = lane_index();
  __syncwarp();
#pragma unroll
  for (int j = 0; j < kHalfColumns / 16; ++j) {
    const auto pair = [&](int i) {
      return cuda::pack_pair<T>(accumulators.values[8 * j + 2 * i], accumulators.values[8 * j + 2 * i + 1]);
    };
    ptx::stmatrix_x4<false>(staged_chunk(staging, lane % 16, j % 4 * 2 + lane / 16) + j / 4 * kResultBoxBytes,
                            pair(0), pair(1), pair(2), pair(3));
  }
}

template <bool kWgrad>
__device__ __forceinline__ void store_results(const Params& params, const Strip& strip, uint32_t staging) {
  ptx::fence_proxy_async();
  __syncwarp();
  if (!ptx::elect_sync() || strip.rows <= 0) return;
#pragma unroll
  for (int box = 0; box < kHalfColumns / kBoxSide; ++box) {
    const int column = strip.column + box * kBoxSide;
    if constexpr (kWgrad) {
      ptx::tma_store(params.out_map, int3{column, strip.row, strip.group}, staging + box * kResultBoxBytes);
    } else {
      ptx::tma_store(params.out_map, ragged_box(strip.row + strip.rows, strip.row, column),
                     staging + box * kResultBoxBytes);
    }
  }
  ptx::bulk_commit();
}

// The warp's four teams take four rows at a time, and of those the 128 activations of a block: a *piece*. The
// members speak of the next one.
class StagedPieces {
 public:
  static constexpr int kTeams = kWarpSize / quant::kRunsPerTile;

  static_assert(kWarpRows / kTeams == 4);

  StagedPieces() = default;
  __device__ __forceinline__ StagedPieces(const Strip& strip, int first_block, bool two_blocks)
      : first_row_(strip.row),
        rows_(min(strip.rows, kWarpRows)),
        first_block_(first_block),
        shift_(two_blocks) {}

  __device__ __forceinline__ int log_count() const { return 2 + shift_; }
  __device__ __forceinline__ bool any_left() const { return kTeams * (next_ >> shift_) < rows_; }
  __device__ __forceinline__ void advance() { ++next_; }

  __device__ __forceinline__ int row() const {
    return kTeams * (next_ >> shift_) + lane_index() / quant::kRunsPerTile;
  }
  __device__ __forceinline__ static int run() { return lane_index() % quant::kRunsPerTile; }
  // Where the lane's run starts if a block is a half of the tile.
  __device__ __forceinline__ int chunk() const { return (next_ & shift_) * 16 + 2 * run(); }

  __device__ __forceinline__ quant::BlockShare share(int width) const {
    return {first_row_ + row(), first_block_ + (next_ & shift_), run(), row() < rows_ ? width : 0};
  }

  __device__ __forceinline__ quant::Pairs read(uint32_t staging, int chunk) const {
    const uint32_t address = staged_chunk(staging, row(), chunk);
    const uint4 a = ptx::ld_shared_v4(address);
    const uint4 b = ptx::ld_shared_v4(address ^ 16);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

 private:
  int first_row_ = 0;
  int rows_ = 0;
  int first_block_ = 0;
  int shift_ = 0;
  int next_ = 0;
};

__device__ __forceinline__ QuantizingEpilogue finisher_of(const Params& params) {
  return {params.activation,    params.kept_range,         params.out.first,
          params.preactivation, params.grad_preactivation, params.dots};
}

// A gated activation needs wide tiles, each of which gives one block.
struct QuantizingActivate {
  static constexpr bool kTakesBias = true;

  const Params& params;
  StagedPieces pieces;

  __device__ __forceinline__ explicit QuantizingActivate(const Params& given) : params(given) {}

  __device__ __forceinline__ void prepare(const Strip& /*strip*/) const {}
  __device__ __forceinline__ void begin(const Strip& strip, bool wide) {
    const bool gated = params.activation.gated;
    pieces = {strip, strip.column / kHalfColumns >> gated, wide && !gated};
  }

  __device__ __forceinline__ void run_piece(uint32_t staging) {
    const bool gated = params.activation.gated;
    const int run = pieces.run();
    const int gates = params.paired_gates ? run / 4 * 16 + run % 4 * 2 : 4 * run;
    const int ups = gates + (params.paired_gates ? 8 : 2);
    finisher_of(params).activate_block(pieces.share(static_cast<int>(params.out.first.cols)),
                                       [&](int /*index*/) {
                                         return RunPair{pieces.read(staging, gated ? gates : pieces.chunk()),
                                                        gated ? pieces.read(staging, ups) : quant::Pairs{}};
                                       });
    pieces.advance();
  }
};

// Pre-activations are loaded a piece ahead.
struct QuantizingActivateGrad {
  static constexpr bool kTakesBias = false;
  static constexpr uint32_t kNoSlot = UINT32_MAX;

  const Params& params;
  StagedPieces pieces;
  KeptShare upcoming{};
  uint32_t slot = kNoSlot;  // of row l % 16 of the tile that is being multiplied
  float weight = 1;         // of that row of the staged one

  __device__ __forceinline__ explicit QuantizingActivateGrad(const Params& given) : params(given) {}

  __device__ __forceinline__ void prepare(const Strip& strip) {
    const int row = lane_index() % kWarpRows;
    slot = row < strip.rows && params.slots.weights ? params.slots.order[strip.row + row] : kNoSlot;
  }

  __device__ __forceinline__ void begin(const Strip& strip, bool wide) {
    pieces = {strip, strip.column / kHalfColumns, wide};
    const uint32_t k = params.slots.k;
    weight = slot != kNoSlot ? params.slots.weights.load_float(slot / k, slot % k) : 1.0F;
    upcoming = finisher_of(params).load_kept(pieces.share(params.n));
  }

  __device__ __forceinline__ void run_piece(uint32_t staging) {
    const QuantizingEpilogue finisher = finisher_of(params);
    RunPair grads[quant::kRunsPerThread];
    finisher.differentiate_block(
        pieces.share(params.n), upcoming, __shfl_sync(kAllLanes, weight, pieces.row()),
        [&](int /*index*/) { return pieces.read(staging, pieces.chunk()); }, grads);
    pieces.advance();
    upcoming = finisher.load_kept(pieces.share(params.n));
  }
};

}  // namespace turnout::gemm::sm90
