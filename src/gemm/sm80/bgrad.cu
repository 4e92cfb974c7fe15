// out[g] = the sum of weight(r) * y[r] over the rows of g, on every GPU.
//
// A team sums a strip of columns over all the rows of a group, so no sum crosses teams and the order of its
// terms follows from the sizes alone. Larger groups get narrower strips, which evens out the work.
#include "cuda/ptx/grid.cuh"
#include "gemm/operands.h"
#include "gemm/sm80/backend.h"
#include "gemm/sm80/octets.cuh"
#include "gemm/sm80/schedule.h"
#include "gemm/sm80/team.cuh"

namespace turnout::gemm::sm80 {
namespace {

constexpr int kThreads = 512;
// A strip is narrowed until it is at most this share of all the work, or one memory sector wide.
constexpr int kEnoughStrips = 512;
constexpr int kMinStripOctets = 2;
constexpr int kBytesInFlight = 64;  // per thread

struct WarpTotals {
  float values[kThreads / kWarpSize][kWarpSize * kOctet];
};
using SumTeam = Team<kThreads, WarpTotals>;

struct Strip {
  GroupSpan span;
  int64_t first_col;
  int octets;  // a power of two: the lanes that share a row
};

__device__ __forceinline__ int strip_octets(int32_t rows, int32_t all_rows, int32_t row_octets) {
  const int64_t enough = max_of<int64_t>(int64_t{all_rows} * row_octets / kEnoughStrips, 4 * kThreads);
  int octets = kWarpSize;
  while (octets > kMinStripOctets && (int64_t{rows} * octets > enough || octets >= 2 * row_octets))
    octets /= 2;
  return octets;
}

// This thread's octet, summed over its share of the rows.
template <typename T>
__device__ __forceinline__ Floats sum_own_rows(const Problem& product, const Strip& strip) {
  constexpr int kBatch = kBytesInFlight / sizeof(Octet<T>);
  const int64_t col = strip.first_col + SumTeam::thread() % strip.octets * kOctet;
  const int count = octet_count(col, product.out.matrix().cols);
  const uint32_t step = kThreads / strip.octets;
  const uint32_t end = strip.span.begin + strip.span.rows;
  Floats total;
  for (uint32_t first = strip.span.begin + SumTeam::thread() / strip.octets; first < end;
       first += kBatch * step) {
    uint32_t rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) rows[i] = min(first + i * step, end - 1);
    if (product.a.gathered) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) rows[i] = product.slots.token(rows[i]);
    }
    Octet<T> octets[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      octets[i] = load_octet<T>(product.a.matrix(), rows[i], col, first + i * step < end ? count : 0);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = first + i * step < end ? product.slots.weight(first + i * step) : 0.0F;
      const Floats values = octets[i].floats();
#pragma unroll
      for (int j = 0; j < kOctet; ++j) total[j] += weight * values[j];
    }
  }
  return total;
}

__device__ __forceinline__ void store_team_total(const Matrix& out, const Strip& strip, Floats total) {
  for (int distance = strip.octets; distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (int j = 0; j < kOctet; ++j) total[j] += __shfl_xor_sync(~0U, total[j], distance);
  }
  auto& totals = SumTeam::shared().values;
  SumTeam::sync();  // the strip before has been read
  auto* own = reinterpret_cast<float4*>(&totals[SumTeam::warp()][SumTeam::lane() * kOctet]);
  own[0] = {total[0], total[1], total[2], total[3]};
  own[1] = {total[4], total[5], total[6], total[7]};
  SumTeam::sync();
  const int col = SumTeam::thread();
  if (col >= strip.octets * kOctet || strip.first_col + col >= out.cols) return;
  float result = 0.0F;
#pragma unroll
  for (int warp = 0; warp < SumTeam::kWarps; ++warp) result += totals[warp][col];
  out.store_float(strip.span.group, strip.first_col + col, result);
}

template <typename T>
__global__ void __launch_bounds__(SumTeam::kBlockThreads, 1)
    sum_groups(const __grid_constant__ Problem product, int32_t row_octets) {
  ptx::await_previous_kernel();
  const int32_t all_rows = product.groups.summary->end - product.groups.summary->begin;
  const auto octets_of = [&](GroupSpan span) { return strip_octets(span.rows, all_rows, row_octets); };
  const auto strips_of = [&](GroupSpan span) {
    return ((row_octets - 1) >> (__ffs(octets_of(span)) - 1)) + 1;
  };
  WorkCursor cursor(product.groups.spans, product.groups.count);
  for (int64_t item = SumTeam::index(); cursor.seek(item, strips_of); item += SumTeam::count()) {
    const GroupSpan span = cursor.span();
    const int octets = octets_of(span);
    const Strip strip{span, cursor.place(item, strips_of(span)) * octets * kOctet, octets};
    store_team_total(product.out.matrix(), strip, sum_own_rows<T>(product, strip));
  }
}

}  // namespace

void run_bgrad(void* stream, const Problem& product) {
  const auto row_octets = static_cast<int32_t>(ceil_div<int64_t>(product.out.matrix().cols, kOctet));
  const int64_t most_strips = int64_t{product.groups.count} * ceil_div(row_octets, kMinStripOctets);
  dispatch_float(product.a.dtype(), [&]<typename T>() {
    cuda::launch(sum_groups<T>, SumTeam::launch_shape(most_strips), stream, product, row_octets);
  });
}

}  // namespace turnout::gemm::sm80
