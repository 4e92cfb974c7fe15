// An epilogue as a pass of its own, on every GPU.
//
// Half a warp takes a strip of a row: kRuns runs of kDotColumns output columns, of which each thread has one
// octet. A thread starts all its loads before it uses any, which keeps enough bytes in flight.
#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "gemm/sm80/backend.h"
#include "gemm/sm80/epilogues.cuh"

namespace turnout::gemm::sm80 {
namespace {

constexpr int kRuns = 2;
constexpr int kStripColumns = kRuns * kDotColumns;
constexpr int kStripThreads = kDotColumns / kOctet;

// As many as have enough registers on one SM.
template <typename T, Finish kFinish>
constexpr int kThreads = sizeof(T) > 2                  ? 512
                         : kFinish == Finish::kActivate ? 1024
                                                        : 768;

template <typename T>
__device__ __forceinline__ void activate_strip(const Problem& product, int64_t row, int64_t first_col) {
  const int64_t width = product.out.matrix().cols;
  Octet<T> loaded[kRuns][2];
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    PairedOctets(product.epilogue.activation, first_col + i * kDotColumns, width)
        .load(product.a.matrix(), row, loaded[i]);
  }
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    const int64_t col = first_col + i * kDotColumns;
    Floats h[2] = {loaded[i][0].floats(), loaded[i][1].floats()};
    if (col < width) activate_octet<T>(product, row, col, h);
  }
}

template <typename T>
__device__ __forceinline__ void differentiate_strip(const Problem& product, int64_t row, int64_t first_col) {
  Octet<T> grads[kRuns];
  Octet<T> saved[kRuns][2];
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    const int64_t col = first_col + i * kDotColumns;
    grads[i] = load_octet<T>(product.a.matrix(), row, col, octet_count(col, product.a.matrix().cols));
    PairedOctets(product.epilogue.activation, col, product.a.matrix().cols)
        .load(product.epilogue.preactivation, row, saved[i]);
  }
  const float weight = product.slots.weight(row);
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    const int64_t col = first_col + i * kDotColumns;
    // The threads of a run stay together for its dot product.
    if (col - col % kDotColumns >= product.a.matrix().cols) break;
    const float dot = differentiate_octet<T>(product, row, col, weight, grads[i].floats(), saved[i]);
    store_dot(product, row, col, dot, true, 0xFFFFU << (lane_index() & kStripThreads));
  }
}

template <typename T>
__device__ __forceinline__ void weigh_strip(const Problem& product, int64_t row, int64_t first_col) {
  const Matrix& stored = product.a.matrix();
  Octet<T> loaded[kRuns];
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    const int64_t col = first_col + i * kDotColumns;
    loaded[i] = load_octet<T>(stored, row, col, octet_count(col, stored.cols));
  }
  const float weight = product.slots.weight(row);
#pragma unroll
  for (int i = 0; i < kRuns; ++i)
    weigh_octet<T>(product, row, first_col + i * kDotColumns, weight, loaded[i].floats());
}

// Whether every row between the groups' first and last is in one of them. A whole warp calls this.
__device__ __forceinline__ bool has_no_gaps(const GroupSpan* spans, const GroupSummary& summary) {
  int32_t rows = 0;
  for (int32_t i = threadIdx.x % kWarpSize; i < summary.occupied; i += kWarpSize) rows += spans[i].rows;
  return __reduce_add_sync(~0U, rows) == summary.end - summary.begin;
}

template <typename T, Finish kFinish>
__global__ void __launch_bounds__(kThreads<T, kFinish>, 1)
    finish_rows(const __grid_constant__ Problem product, uint32_t row_strips) {
  ptx::await_previous_kernel();
  const GroupSummary* summary = product.groups.summary;
  // Groups without gaps are taken as one, so that no thread has to walk along them.
  const bool as_one = has_no_gaps(product.groups.spans, *summary);
  const uint32_t step = gridDim.x * blockDim.x / kStripThreads;
  // The next strip of this half warp, counted from the start of `row`.
  uint32_t strip = (blockIdx.x * blockDim.x + threadIdx.x) / kStripThreads;
  for (int32_t left = as_one ? 1 : summary->occupied; left > 0; --left) {
    const GroupSpan span =
        as_one ? GroupSpan{0, summary->begin, summary->end - summary->begin} : product.groups.spans[left - 1];
    const uint32_t end = span.begin + span.rows;
    uint32_t row = span.begin;
    for (;; strip += step) {
      row += strip / row_strips;
      strip %= row_strips;
      if (row >= end) break;
      const uint32_t col = strip * kStripColumns + threadIdx.x % kStripThreads * kOctet;
      if constexpr (kFinish == Finish::kStore) {
        weigh_strip<T>(product, row, col);
      } else if constexpr (kFinish == Finish::kActivate) {
        activate_strip<T>(product, row, col);
      } else {
        differentiate_strip<T>(product, row, col);
      }
    }
    strip += (row - end) * row_strips;
  }
}

template <typename T, Finish kFinish>
void launch_pass(void* stream, const Problem& product) {
  constexpr int kBlockThreads = kThreads<T, kFinish>;
  const auto row_strips = ceil_div<int64_t>(product.output_width(), kStripColumns);
  const auto most_blocks = ceil_div<int64_t>(product.groups.rows * row_strips, kBlockThreads / kStripThreads);
  cuda::launch(finish_rows<T, kFinish>,
               {.blocks = min_of<int64_t>(most_blocks, cuda::usable_sms()), .threads = kBlockThreads}, stream,
               product, static_cast<uint32_t>(row_strips));
}

}  // namespace

void run_epilogue(void* stream, const Problem& product) {
  dispatch_float(product.a.dtype(), [&]<typename T>() {
    if (product.weighs_results()) return launch_pass<T, Finish::kStore>(stream, product);
    if (product.epilogue.finish == Finish::kActivate)
      return launch_pass<T, Finish::kActivate>(stream, product);
    launch_pass<T, Finish::kActivateGrad>(stream, product);
  });
}

}  // namespace turnout::gemm::sm80
