// What becomes of a scaled product's tile once a warp has rounded its 16 rows and staged them in shared
// memory. An epilogue is made when its tile begins, and run(halves, staging) ends it.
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

template <typename T, int kColumns>
__device__ __forceinline__ void stage_results(const Accumulators<kColumns>& accumulators, uint32_t staging) {
  const int lane = lane_index();
#pragma unroll
  for (int j = 0; j < kColumns / 16; ++j) {
    const auto pair = [&](int i) {
      return cuda::pack_pair<T>(accumulators.values[8 * j + 2 * i], accumulators.values[8 * j + 2 * i + 1]);
    };
    ptx::stmatrix_x4<false>(staged_chunk(staging, lane % 16, j % 4 * 2 + lane / 16) + j / 4 * kResultBoxBytes,
                            pair(0), pair(1), pair(2), pair(3));
  }
}

template <bool kWgrad>
struct ScaledStore {
  static constexpr bool kStores = true;
  static constexpr bool kTakesBias = !kWgrad;

  const Params& params;
  const Strip& strip;

  __device__ __forceinline__ void run(int halves, uint32_t staging) const {
    if (params.out.first.dtype == DType::kFloat32) return;  // those left from the accumulators
    ptx::fence_proxy_async();
    __syncwarp();
    if (!ptx::elect_sync() || strip.rows <= 0) return;
#pragma unroll
    for (int box = 0; box < kWideTileN / kBoxSide; ++box) {
      if (box == 2 * halves) break;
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
};

// The warp's four teams take four rows at a time, and of those the 128 activations of a block: a *piece*.
class StagedPieces {
 public:
  static constexpr int kTeams = kWarpSize / quant::kRunsPerTile;

  __device__ __forceinline__ StagedPieces(const Strip& strip, int first_block, int blocks, int width)
      : first_row_(strip.row),
        rows_(min(strip.rows, kWarpRows)),
        first_block_(first_block),
        shift_(blocks - 1),
        width_(width) {}

  __device__ __forceinline__ bool has(int piece) const { return kTeams * (piece >> shift_) < rows_; }
  __device__ __forceinline__ int row(int piece) const {
    return kTeams * (piece >> shift_) + lane_index() / quant::kRunsPerTile;
  }
  __device__ __forceinline__ static int run() { return lane_index() % quant::kRunsPerTile; }
  // Where the lane's run starts if a block is a half of the tile.
  __device__ __forceinline__ int chunk(int piece) const { return (piece & shift_) * 16 + 2 * run(); }

  __device__ __forceinline__ quant::BlockShare share(int piece) const {
    return {first_row_ + row(piece), first_block_ + (piece & shift_), run(), row(piece) < rows_ ? width_ : 0};
  }

  __device__ __forceinline__ quant::Pairs read(uint32_t staging, int piece, int chunk) const {
    const uint32_t address = staged_chunk(staging, row(piece), chunk);
    const uint4 a = ptx::ld_shared_v4(address);
    const uint4 b = ptx::ld_shared_v4(address ^ 16);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

 private:
  int first_row_;
  int rows_;
  int first_block_;
  int shift_;  // a tile has one block or two
  int width_;
};

__device__ __forceinline__ QuantizingEpilogue finisher_of(const Params& params) {
  return {params.activation, params.out.first, params.preactivation, params.grad_preactivation, params.dots};
}

// A gated activation needs wide tiles, each of which gives one block.
struct QuantizingActivate {
  static constexpr bool kStores = false;
  static constexpr bool kTakesBias = true;

  const Params& params;
  const Strip& strip;

  __device__ __forceinline__ void run(int halves, uint32_t staging) const {
    const bool gated = params.activation.gated;
    const StagedPieces pieces(strip, strip.column / kHalfColumns >> gated, gated ? 1 : halves,
                              static_cast<int>(params.out.first.cols));
    const int run = pieces.run();
    const int gates = params.paired_gates ? run / 4 * 16 + run % 4 * 2 : 4 * run;
    const int ups = gates + (params.paired_gates ? 8 : 2);
    __syncwarp();
#pragma unroll 1
    for (int piece = 0; pieces.has(piece); ++piece) {
      finisher_of(params).activate_block(pieces.share(piece), [&](int /*index*/) {
        return RunPair{pieces.read(staging, piece, gated ? gates : pieces.chunk(piece)),
                       gated ? pieces.read(staging, piece, ups) : quant::Pairs{}};
      });
    }
  }
};

// The tile's pre-activations come to L2 while it is multiplied, and to registers a piece ahead.
class QuantizingActivateGrad {
 public:
  static constexpr bool kStores = false;
  static constexpr bool kTakesBias = false;

  __device__ __forceinline__ QuantizingActivateGrad(const Params& params, const Strip& strip)
      : params_(params), strip_(strip) {
    const int row = strip.row + lane_index() % kWarpRows;
    const bool exists = lane_index() % kWarpRows < strip.rows;
    if (exists && params.slots.weights) slot_ = params.slots.order[row];
    const int half = lane_index() / kWarpRows;  // gates, or ups
    const int columns =
        exists && half <= params.activation.gated ? min(params.n - strip.column, params.tiling.tile_n) : 0;
    const uint8_t* codes = quant::code_at(params.preactivation, row, half * params.n + strip.column);
    const int block = half * quant::pieces(params.n, kHalfColumns) + strip.column / kHalfColumns;
#pragma unroll
    for (int column = 0; column < kWideTileN; column += 32) {
      ptx::prefetch_l2_if(column < columns, codes + column);
      if (column % kHalfColumns == 0)
        ptx::prefetch_l2_if(column < columns,
                            quant::scale_behind(params.preactivation, row, block + column / kHalfColumns));
    }
  }

  __device__ __forceinline__ void run(int halves, uint32_t staging) const {
    const QuantizingEpilogue finisher = finisher_of(params_);
    const StagedPieces pieces(strip_, strip_.column / kHalfColumns, halves, params_.n);
    KeptShare upcoming = finisher.load_kept(pieces.share(0));
    const RowSlots& slots = params_.slots;
    const uint32_t k = slots.k;
    const float weight = slot_ != kNoSlot ? slots.weights.load_float(slot_ / k, slot_ % k) : 1.0F;
    __syncwarp();
#pragma unroll 1
    for (int piece = 0; pieces.has(piece); ++piece) {
      const KeptShare kept = upcoming;
      upcoming = finisher.load_kept(pieces.share(piece + 1));
      finisher.differentiate_block(
          pieces.share(piece), kept, __shfl_sync(kAllLanes, weight, pieces.row(piece)),
          [&](int /*index*/) { return pieces.read(staging, piece, pieces.chunk(piece)); });
    }
  }

 private:
  static constexpr uint32_t kNoSlot = UINT32_MAX;

  const Params& params_;
  const Strip& strip_;
  uint32_t slot_ = kNoSlot;  // of row l % 16
};

}  // namespace turnout::gemm::sm90
