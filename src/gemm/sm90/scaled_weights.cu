// Quantizes a product's weights while that product runs.
//
// Quantizing is bound by memory and multiplying is not, and a fifth of the SMs can move half of what all can.
// So the whole card quantizes only the first groups' weights. A few SMs go on with the others, in the order
// in which the product takes them, and count each group's finished squares in the group table. The product
// starts beside them, and gets their SMs when they leave. Nothing here waits for it, so running in turn is
// only slower.
//
// A *team* of four warps takes a square of 128 x 128 weights at a time.
#include "cuda/device.h"
#include "cuda/launch.h"
#include "gemm/device/scheduler.cuh"
#include "gemm/sm90/backend.h"
#include "quant/patch.cuh"

namespace turnout::gemm::sm90 {
namespace {

using quant::kLaneColumns;
using quant::kRunLength;
using quant::kTileSide;
using quant::Patch;

constexpr int kFirstShare = 32;  // one group in this many is quantized before the product starts
constexpr int kTeams = 4;
constexpr int kTeamWarps = 4;
constexpr int kTeamThreads = kTeamWarps * kWarpSize;

struct Square {
  int group;  // -1 after the last that has rows
  int top;
  int left;
};

struct Squares {
  MatrixStack values;  // bfloat16 in aligned rows
  MatrixStack codes;   // [out, in]
  MatrixStack scales;  // for the squares of `values`
  GroupTable groups;
  uint32_t across;
  uint32_t per_group;
  uint32_t begin;  // among the squares of all spans
  uint32_t end;

  __device__ __forceinline__ Square square(uint32_t item) const {
    const GroupSpan span = item < end ? groups.spans[item / per_group] : GroupSpan{};
    const uint32_t index = item % per_group;
    return {span.rows > 0 ? span.group : -1, static_cast<int>(index / across * kTileSide),
            static_cast<int>(index % across * kTileSide)};
  }
};

struct Shared {
  quant::StagedCodes staging[kTeams * kTeamWarps];
  alignas(16) uint32_t amaxes[2][kTeams][kTeamWarps];
};

__device__ __forceinline__ int team_index() { return uniform(threadIdx.x / kTeamThreads); }
__device__ __forceinline__ void synchronize_team() { __barrier_sync_count(1 + team_index(), kTeamThreads); }

// `exchange` must not be that of the previous square, which a warp may still be reading.
__device__ __forceinline__ uint32_t measure(const Patch& patch, uint32_t (&exchange)[kTeamWarps]) {
  quant::Pairs amaxes{};
#pragma unroll
  for (const auto& row : patch) {
#pragma unroll
    for (int j = 0; j < 4; ++j) amaxes.words[j] = quant::larger_magnitudes(amaxes.words[j], row.words[j]);
  }
  exchange[warp_index() % kTeamWarps] = __reduce_max_sync(kAllLanes, quant::amax_of(amaxes));
  synchronize_team();
  return max(max(exchange[0], exchange[1]), max(exchange[2], exchange[3]));
}

__device__ __forceinline__ void store_rows(const Patch& patch, uint32_t multipliers, uint8_t* to,
                                           uint32_t pitch, int rows) {
  const auto encode = [&](uint32_t pair) {
    const uint32_t scaled = quant::pair_product(pair, multipliers);
    return encode_fp8_pair<E4M3>(quant::low_of(scaled), quant::high_of(scaled));
  };
  if (rows <= 0) return;
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    const uint32_t* words = patch[i].words;
    *reinterpret_cast<uint2*>(to + ptx::mul_wide(i, pitch)) = {
        quant::lows_of(encode(words[0]), encode(words[1])),
        quant::lows_of(encode(words[2]), encode(words[3]))};
  }
}

// The launch for the first groups also sets all the counts.
template <bool kTransposes>
__global__ void __launch_bounds__(kTeams* kTeamThreads, 1)
    quantize_squares(const __grid_constant__ Squares job) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  ptx::await_previous_kernel();
  const GroupTable& groups = job.groups;
  const Matrix& x = job.values.first;
  const bool is_first = job.begin == 0;
  for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; is_first && i < groups.count;
       i += gridDim.x * blockDim.x)
    groups.progress[groups.spans[i].group] = i < job.end / job.per_group ? job.per_group : 0;

  const int thread = threadIdx.x % kTeamThreads;
  const int warp_column = thread / kWarpSize * kWarpSize;
  const int own_row =
      kTransposes ? quant::first_row_of_lane() : thread / (kTileSide / kLaneColumns) * kRunLength;
  const int own_column = kTransposes ? warp_column + thread % quant::kQuad * kLaneColumns
                                     : thread % (kTileSide / kLaneColumns) * kLaneColumns;
  int unreported = -1;  // the group of the previous square
  const auto report = [&] {
    if (thread == 0 && unreported >= 0 && !is_first) ptx::add_release(&groups.progress[unreported], 1);
  };
  int turn = 0;
  const uint32_t teams = gridDim.x * kTeams;
  uint32_t item = job.begin + blockIdx.x * kTeams + team_index();
  for (Square next = job.square(item); next.group >= 0; turn ^= 1) {
    const auto [group, top, left] = next;
    const int rows = left + own_column < x.cols ? static_cast<int>(x.rows) - top - own_row : 0;
    const auto* source = static_cast<const uint16_t*>(x.data) + group * job.values.stride +
                         (top + own_row) * x.row_stride + left + own_column;
    Patch patch = {};
    if (rows > 0) {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        const void* row = ptx::mad_wide(2 * i, static_cast<uint32_t>(x.row_stride), source);
        patch[i] = bit_cast<quant::Words<16>>(__ldcs(static_cast<const uint4*>(row)));
      }
    }
    next = job.square(item += teams);
    const int ahead = next.top + thread;
#pragma unroll
    for (int half = 0, column = next.left; half < 2; ++half, column += kTileSide / 2)
      ptx::prefetch_l2_if(next.group >= 0 && ahead < x.rows && column < x.cols,
                          static_cast<const uint16_t*>(x.data) + next.group * job.values.stride +
                              ahead * x.row_stride + column);
    const quant::PowerScale scale =
        quant::fp8_power_scale(measure(patch, shared.amaxes[turn][team_index()]), DType::kFloat8E4M3);
    report();
    unreported = group;
    if (thread == 0) *job.scales[group].at<float>(top / kTileSide, left / kTileSide) = scale.stored;
    const uint32_t multipliers = quant::twice(scale.multiplier);
    const int64_t pitch = job.codes.first.row_stride;
    uint8_t* codes = static_cast<uint8_t*>(job.codes.first.data) + group * job.codes.stride;
    if constexpr (kTransposes) {
      quant::StagedCodes& staged = shared.staging[warp_index()];
      staged.put<E4M3>(patch, [&](int /*column*/) { return multipliers; });
      staged.store(codes + (left + warp_column) * pitch + top, pitch,
                   static_cast<int>(x.cols) - left - warp_column, static_cast<int>(x.rows) - top);
    } else {
      store_rows(patch, multipliers, codes + (top + own_row) * pitch + left + own_column, pitch, rows);
    }
  }
  synchronize_team();
  report();
}

}  // namespace

uint32_t quantize_beside(void* stream, const Problem& product, const MatrixStack& weights, int sms) {
  const bool transposes = weights.first.col_stride == 1;
  const MatrixStack values = transposes ? weights : weights.transposed();
  const MatrixStack& scales = product.b.scales.values;
  const uint32_t across = ceil_div<int64_t>(values.first.cols, kTileSide);
  const uint32_t per_group = across * ceil_div<int64_t>(values.first.rows, kTileSide);
  const auto launch = [&](uint32_t first_span, uint32_t end_span, int blocks, int cluster) {
    cuda::launch(transposes ? quantize_squares<true> : quantize_squares<false>,
                 {blocks, kTeams * kTeamThreads, sizeof(Shared), cluster}, stream,
                 Squares{values, product.b.data.transposed(), transposes ? scales.transposed() : scales,
                         product.groups, across, per_group, first_span * per_group, end_span * per_group});
  };
  const int first_groups = ceil_div(product.groups.count, kFirstShare);
  launch(0, first_groups, cuda::usable_sms(), 1);
  // In pairs, since the product's blocks need theirs.
  launch(first_groups, product.groups.count, round_up(sms, 2), 2);
  return per_group;
}

}  // namespace turnout::gemm::sm90
