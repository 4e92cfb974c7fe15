// out[t, j] = <x[t], rows[position[t, j]]>. A warp owns one slot. The slots of a token are neighbours in a
// block, so they share its row of x through L1.
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/warp.h"
#include "dispatch/pieces.cuh"
#include "dispatch/rows.h"

namespace turnout::dispatch {
namespace {

constexpr int kWarps = 8;
constexpr int kSegmentsInFlight = 4;

// This lane's share of the product.
template <typename Piece>
__device__ __forceinline__ float partial_dot(const RowDots& dots, int64_t token, int64_t row) {
  using Word = Piece::Word;
  float sum = 0.0F;
  for (int64_t first = lane_index(); first < dots.x.cols; first += kSegmentsInFlight * kWarpSize) {
    Word token_words[kSegmentsInFlight];
    Word row_words[kSegmentsInFlight];
#pragma unroll
    for (int i = 0; i < kSegmentsInFlight; ++i) {
      const int64_t piece = first + i * kWarpSize;
      token_words[i] = piece < dots.x.cols ? __ldca(word_at<Word>(dots.x, token, piece)) : Word{};
      row_words[i] = piece < dots.x.cols ? __ldcg(word_at<Word>(dots.rows, row, piece)) : Word{};
    }
#pragma unroll
    for (int i = 0; i < kSegmentsInFlight; ++i) {
      float a[Piece::kLength];
      float b[Piece::kLength];
      Piece::unpack(token_words[i], a);
      Piece::unpack(row_words[i], b);
#pragma unroll
      for (int j = 0; j < Piece::kLength; ++j) sum = fmaf(a[j], b[j], sum);
    }
  }
  return sum;
}

template <typename Piece>
__global__ void __launch_bounds__(kWarps* kWarpSize) dot_slots(RowDots dots) {
  ptx::await_previous_kernel();
  const auto slot = static_cast<uint32_t>(warp_in_grid());
  const uint32_t token = slot / static_cast<uint32_t>(dots.out.cols);
  const uint32_t choice = slot % static_cast<uint32_t>(dots.out.cols);
  if (token >= dots.out.rows) return;
  const int32_t row = dots.slots.row(token, choice, dots.rows.rows);
  float sum = row >= 0 ? partial_dot<Piece>(dots, token, row) : 0.0F;
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  if (lane_index() == 0) dots.out.store_float(token, choice, sum);
}

}  // namespace

void run_gpu(void* stream, const RowDots& dots) {
  dispatch_piece(dots.x, dots.rows, [&]<typename Piece>() {
    cuda::launch(dot_slots<Piece>,
                 {ceil_div<int64_t>(dots.out.rows * dots.out.cols, kWarps), kWarps * kWarpSize}, stream,
                 RowDots{Piece::view(dots.x), Piece::view(dots.rows), dots.slots, dots.out});
  });
}

}  // namespace turnout::dispatch
