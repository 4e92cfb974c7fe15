// Puts the elements of each row in the order in which an fprop dequantizes the weights. Chunk c of a quad
// holds pair c % 4 of octet c / 4, from each of the quad's four pieces.
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "gemm/sm90/large_packed/pipeline.cuh"

namespace turnout::gemm::sm90::large_packed {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsAtOnce = 4;

// Four lanes load an octet of each piece, and exchange their pairs.
template <int kBits>
__global__ void __launch_bounds__(kThreads)
    reorder(const __grid_constant__ Matrix x, const GroupSummary* only_groups,
            const __grid_constant__ Matrix out) {
  constexpr int kPieceElements = 8 * packed::kPieceBytes / kBits;
  constexpr int kQuadChunks = kPieceElements / 2;
  ptx::await_previous_kernel();
  const int64_t begin = only_groups != nullptr ? only_groups->begin : 0;
  const int64_t end = only_groups != nullptr ? only_groups->end : x.rows;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t first_row = index / (out.cols / 8) * kRowsAtOnce;
  const int chunk = static_cast<int>(index % (out.cols / 8));
  const int piece = chunk % 4;
  const int element =
      chunk / kQuadChunks * 4 * kPieceElements + piece * kPieceElements + chunk % kQuadChunks / 4 * 8;
  const auto wanted = [&](int i) { return first_row + i >= begin && first_row + i < end; };
  uint4 octets[kRowsAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kRowsAtOnce; ++i) {
    if (wanted(i) && element < x.cols)
      octets[i] = *reinterpret_cast<const uint4*>(x.at<uint16_t>(first_row + i, element));
  }
#pragma unroll
  for (int i = 0; i < kRowsAtOnce; ++i) {
    uint4 pairs = packed::pair_up<kBits>(octets[i]);
    const auto exchange = [&](uint32_t& low, uint32_t& high, int distance) {
      const bool upper = (piece & distance) != 0;
      const uint32_t other = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
      low = upper ? other : low;
      high = upper ? high : other;
    };
    exchange(pairs.x, pairs.y, 1);
    exchange(pairs.z, pairs.w, 1);
    exchange(pairs.x, pairs.z, 2);
    exchange(pairs.y, pairs.w, 2);
    if (wanted(i)) *reinterpret_cast<uint4*>(out.at<uint16_t>(first_row + i, 8 * chunk)) = pairs;
  }
}

}  // namespace

void reorder_rows(void* stream, const Matrix& x, const GroupSummary* only_groups, int bits,
                  const Matrix& out) {
  const int64_t threads = ceil_div<int64_t>(out.rows, kRowsAtOnce) * (out.cols / 8);
  cuda::launch(bits == 4 ? reorder<4> : reorder<8>, {ceil_div<int64_t>(threads, kThreads), kThreads}, stream,
               x, only_groups, out);
}

}  // namespace turnout::gemm::sm90::large_packed
