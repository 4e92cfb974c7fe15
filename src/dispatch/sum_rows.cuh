// out[r] = the sum of weight * x[row] over the terms of r, in their order. `Terms` lists them:
//
//   Interval of(int64_t r)                      the numbers of r's terms
//   WeightedRow get(int64_t r, int64_t number)  one of them; its row is -1 if it is dropped
//
// A warp owns a few segments of one output row. Its lanes look up 32 terms at a time, and it then reads the
// kept ones in batches. Every element sees the same chain of multiply-adds whatever the tile, so the choice
// of tile does not change a bit of the result.
#pragma once

#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/warp.h"
#include "dispatch/pieces.cuh"
#include "dispatch/rows.h"

namespace turnout::dispatch {

constexpr int kSumWarps = 4;
constexpr int kSumLoadsInFlight = 8;

template <typename Piece, int kSegments>
struct RowSum {
  using Word = Piece::Word;
  static constexpr int kBatch = kSumLoadsInFlight / kSegments;

  uint32_t first_piece;  // this lane's
  uint32_t pieces;       // of a whole row
  float sums[kSegments][Piece::kLength] = {};

  __device__ bool has(int segment) const { return first_piece + segment * kWarpSize < pieces; }
  __device__ int64_t piece(int segment) const { return int64_t{first_piece} + segment * kWarpSize; }

  // Adds the terms of the lowest kBatch lanes in `lanes`, and returns the others.
  __device__ uint32_t add_batch(const Matrix& x, WeightedRow term, uint32_t lanes) {
    Word words[kBatch][kSegments];
    uint32_t unread = lanes;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, unread &= unread - 1) {
      const int row = __shfl_sync(kAllLanes, term.row, __ffs(unread) - 1);
#pragma unroll
      for (int segment = 0; segment < kSegments; ++segment) {
        words[i][segment] =
            unread != 0 && has(segment) ? __ldcg(word_at<Word>(x, row, piece(segment))) : Word{};
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i, lanes &= lanes - 1) {
      const float weight = __shfl_sync(kAllLanes, term.weight, __ffs(lanes) - 1);
      if (lanes != 0) add(words[i], weight);
    }
    return lanes;
  }

  __device__ void add(const Word (&words)[kSegments], float weight) {
#pragma unroll
    for (int segment = 0; segment < kSegments; ++segment) {
      float values[Piece::kLength];
      Piece::unpack(words[segment], values);
#pragma unroll
      for (int i = 0; i < Piece::kLength; ++i) sums[segment][i] = fmaf(weight, values[i], sums[segment][i]);
    }
  }

  __device__ void store(const Matrix& out, int64_t row) const {
#pragma unroll
    for (int segment = 0; segment < kSegments; ++segment) {
      if (has(segment)) Piece::store(out, row, piece(segment), sums[segment]);
    }
  }
};

template <typename Piece, int kSegments, typename Terms>
__global__ void __launch_bounds__(kSumWarps* kWarpSize)
    sum_terms(Matrix x, Terms terms, Matrix out, uint32_t row_tiles) {
  const int64_t row = warp_in_grid() / row_tiles;
  const auto tile = static_cast<uint32_t>(warp_in_grid() - row * row_tiles);
  ptx::await_previous_kernel();
  if (row >= out.rows) return;

  RowSum<Piece, kSegments> sum{tile * kSegments * kWarpSize + lane_index(), static_cast<uint32_t>(out.cols)};
  const Interval numbers = terms.of(row);
  for (int64_t first = numbers.begin; first < numbers.end; first += kWarpSize) {
    const int64_t number = first + lane_index();
    const WeightedRow term = number < numbers.end ? terms.get(row, number) : WeightedRow{};
    uint32_t kept = __ballot_sync(kAllLanes, term.row >= 0);
    while (kept != 0) kept = sum.add_batch(x, term, kept);
  }
  sum.store(out, row);
}

// Little work is spread over as many SMs as it can be.
template <typename Piece, int kSegments, typename Terms>
void launch_sum(void* stream, const Matrix& x, const Terms& terms, const Matrix& out) {
  const int64_t row_tiles = ceil_div<int64_t>(Piece::view(out).cols, kSegments * kWarpSize);
  const int64_t tiles = out.rows * row_tiles;
  const int64_t warps = clamp<int64_t>(tiles / cuda::current_device().sm_count, 1, kSumWarps);
  cuda::launch(sum_terms<Piece, kSegments, Terms>,
               {ceil_div(tiles, warps), static_cast<int>(warps) * kWarpSize}, stream, Piece::view(x), terms,
               Piece::view(out), static_cast<uint32_t>(row_tiles));
}

}  // namespace turnout::dispatch
