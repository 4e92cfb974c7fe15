// The gather turned around, for when each slot's row is known: a warp reads a few segments of one token once,
// and writes them to all its rows. It also clears those segments of the empty rows in the token's share of
// `out`.
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/warp.h"
#include "dispatch/pieces.cuh"
#include "dispatch/rows.h"

namespace turnout::dispatch {
namespace {

constexpr int kWarps = 4;
constexpr int kSegments = 2;

struct Tile {
  int64_t first_piece;  // this lane's
  uint4 words[kSegments] = {};

  __device__ void load(const Matrix& x, int64_t token) {
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      const int64_t piece = first_piece + i * kWarpSize;
      if (piece < x.cols) words[i] = __ldcs(word_at<uint4>(x, token, piece));
    }
  }

  // To the row that each of `lanes` holds.
  template <typename Move>
  __device__ void store(const Matrix& out, WeightedRow target, uint32_t lanes) const {
    for (; lanes != 0; lanes &= lanes - 1) {
      const int row = __shfl_sync(kAllLanes, target.row, __ffs(lanes) - 1);
      const float weight = __shfl_sync(kAllLanes, target.weight, __ffs(lanes) - 1);
#pragma unroll
      for (int i = 0; i < kSegments; ++i) {
        const int64_t piece = first_piece + i * kWarpSize;
        if (piece < out.cols) __stcs(word_at<uint4>(out, row, piece), Move::apply(words[i], weight));
      }
    }
  }
};

// Where a slot goes. Asking the row in turn gives every row one writer, even in a plan that contradicts
// itself.
__device__ __forceinline__ WeightedRow target_of(const Gather& gather, Interval range, int64_t token,
                                                 int64_t choice) {
  if (choice >= gather.k) return {};
  const int64_t row = gather.position.load_index(token, choice);
  if (!range.contains(row)) return {};
  const float weight = gather.weight(row, token, choice);
  if (gather.order.load_index(row) != token * gather.k + choice) return {};
  return {static_cast<int32_t>(row), weight};
}

template <typename Move>
__device__ __forceinline__ void copy_token(const Gather& gather, Interval range, int64_t token, Tile tile) {
  for (int64_t first = 0; first < gather.k; first += kWarpSize) {
    const WeightedRow target = target_of(gather, range, token, first + lane_index());
    const uint32_t kept = __ballot_sync(kAllLanes, target.row >= 0);
    if (kept != 0) tile.load(gather.x, token);
    tile.store<Move>(gather.out, target, kept);
  }
}

__device__ __forceinline__ void clear_empty_rows(const Gather& gather, Interval range, Interval rows,
                                                 const Tile& zeros) {
  for (int64_t first = rows.begin; first < rows.end; first += kWarpSize) {
    const int64_t row = first + lane_index();
    const bool empty =
        row < rows.end && (range.contains(row) ? gather.source(row).row < 0 : gather.zero_fill);
    zeros.store<Copy<uint4>>(gather.out, {static_cast<int32_t>(row)}, __ballot_sync(kAllLanes, empty));
  }
}

template <typename Move>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    spread_tokens(Gather gather, uint32_t row_tiles, int64_t share) {
  const int64_t token = warp_in_grid() / row_tiles;
  const Tile zeros{(warp_in_grid() - token * row_tiles) * kSegments * kWarpSize + lane_index()};
  ptx::await_previous_kernel();
  if (token >= gather.x.rows) return;
  const Interval range = gather.range.within(gather.out.rows);
  copy_token<Move>(gather, range, token, zeros);
  clear_empty_rows(gather, range, {token * share, min((token + 1) * share, gather.out.rows)}, zeros);
}

template <typename Move>
void launch_spread(void* stream, Gather gather) {
  gather.x = in_words(gather.x, sizeof(uint4));
  gather.out = in_words(gather.out, sizeof(uint4));
  const int64_t row_tiles = ceil_div<int64_t>(gather.x.cols, kSegments * kWarpSize);
  cuda::launch(spread_tokens<Move>,
               {ceil_div<int64_t>(gather.x.rows * row_tiles, kWarps), kWarps * kWarpSize}, stream, gather,
               static_cast<uint32_t>(row_tiles), ceil_div(gather.out.rows, gather.x.rows));
}

}  // namespace

void spread_gpu(void* stream, const Gather& gather) {
  if (!gather.weighted()) return launch_spread<Copy<uint4>>(stream, gather);
  dispatch_float(gather.x.dtype, [&]<typename T>() { launch_spread<Scale<VectorPiece<T>>>(stream, gather); });
}

}  // namespace turnout::dispatch
