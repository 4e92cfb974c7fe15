// The products whose scales change along the sum, of FP8 codes or bfloat16. Each step is summed by itself,
// scaled and added to the total.
#include "cuda/ptx/grid.cuh"
#include "gemm/sm80/backend.h"
#include "gemm/sm80/codes.cuh"
#include "gemm/sm80/finish.cuh"
#include "gemm/sm80/pipeline.cuh"

namespace turnout::gemm::sm80 {
namespace {

using Shape = ScaledTile;
using Sums = Accumulators<BFloat16, Shape>;
static_assert(Shape::kRows + Shape::kCols == kTileThreads);

__device__ __forceinline__ ScaledMatrix left_lines(const Problem& product, const Tile& tile) {
  return scaled_lines(product.a, tile.group, product.kind == Kind::kWgrad);
}

// A thread brings the scales of one line of the tile into shared memory: the rows', then the columns'.
class ScaleLoader {
 public:
  __device__ __forceinline__ ScaleLoader(const Problem& product, const Tile& tile, Depth depth)
      : depth_(depth) {
    const bool is_left = own_thread() < Shape::kRows;
    const Scales& scales = is_left ? product.a.scales : product.b.scales;
    const int own = own_thread() % Shape::kRows;
    const bool exists = own < (is_left ? tile.rows : product.output_width() - tile.first_line);
    if (exists && scales)
      first_ = scales.at(tile.group, (is_left ? tile.first_row : tile.first_line) + own, 0);
    stride_ = scales.values.first.col_stride;
    run_ = scales.depth_run;
  }

  // For the step after `done` of the depth.
  __device__ __forceinline__ float load(int done) const {
    if (first_ == nullptr || done >= depth_.count) return 1.0F;
    return first_[static_cast<uint32_t>(depth_.begin + done) / run_ * stride_];
  }

 private:
  Depth depth_;
  const float* first_ = nullptr;
  int64_t stride_;
  uint32_t run_;
};

template <typename Loader>
__device__ __forceinline__ void multiply_unscaled(const Problem& product, const Term& term, uint32_t stage,
                                                  int depth, Sums& sums) {
  if constexpr (sizeof(typename Loader::Element) == 2) {
    multiply_step<Shape, Loader>(term, stage, depth, sums.values);
  } else {
    const uint32_t thread = own_thread();
#pragma unroll 1
    for (int phase = 0; phase * (kStepBytes / kPhases) < depth; ++phase) {
      Fragments<Shape> codes;
      load_fragments<uint8_t, Order::kByLine, Order::kByLine>(codes, stage, phase, thread);
      dispatch_fp8(product.a.dtype(), [&]<typename Left>() {
        dispatch_fp8(product.b.dtype(),
                     [&]<typename Right>() { multiply_codes<Left, Right>(codes, sums.values); });
      });
    }
  }
}

__device__ __forceinline__ void add_scaled(const Sums& step, const float* scales, Sums& total) {
  const uint32_t thread = own_thread();
#pragma unroll
  for (int i = 0; i < 2 * Sums::kDown; ++i) {
    const float row_scale = scales[Sums::row(thread, i / 2, i % 2)];
#pragma unroll
    for (int j = 0; j < 2 * Sums::kAcross; ++j) {
      const int place = i % 2 * 2 + j % 2;
      float& sum = total.values[i / 2][j / 2][place];
      sum = fmaf(step.values[i / 2][j / 2][place] * row_scale,
                 scales[Shape::kRows + Sums::col(thread, j / 2, j % 2)], sum);
    }
  }
}

// No scale changes within a step of the job. Scales are loaded two steps early and stored one step early.
template <typename Loader>
__device__ __forceinline__ void multiply_scaled(const Problem& product, const Job& job, Loader& loader,
                                                Sums& total) {
  constexpr int kDepth = kStepDepth<typename Loader::Element>;
  auto& scales = tile_memory<Shape>().values;
  const bool works = has_results<Shape>(job);
  const ScaleLoader own(product, job.tile, job.depth);
  float next_scale = own.load(kDepth);
  scales[0][threadIdx.x] = own.load(0);
  run_steps_in_turn<Shape>(job, loader, [&](uint32_t stage, int done, int depth) {
    const uint32_t parity = static_cast<uint32_t>(done) / kDepth % 2;
    scales[1 - parity][threadIdx.x] = next_scale;
    next_scale = own.load(done + 2 * kDepth);
    if (!works) return;
    Sums step{};
    multiply_unscaled<Loader>(product, job.term, stage, depth, step);
    add_scaled(step, scales[parity], total);
  });
}

template <typename T>
__global__ void __launch_bounds__(kTileThreads, 1)
    multiply_with_scales(const __grid_constant__ Params given) {
  using Loader = LineLoader<T, Shape>;

  ptx::await_previous_kernel();
  if (given.product.epilogue.zero_fill) zero_other_rows(given.product);
  for_each_tile<Shape, Sums>(
      given, [](const Params& params, const Tile& tile) { return start<Shape, Loader>(Job(params, tile)); },
      [](const Params& params, const Tile& tile, Loader& loader, Sums& total) {
        const Problem& product = params.product;
        // An irregular term is cut wherever a scale changes.
        Job job(params, tile);
#pragma unroll 1
        for (int32_t rest = job.depth.count;; job.depth = {job.depth.begin + job.depth.count, rest}) {
          Depth& depth = job.depth;
          if (!job.term.regular) {
            depth.count = left_lines(product, tile).columns_alike(depth.begin, depth.count);
            depth.count = scaled_lines(product.b, tile.group, true).columns_alike(depth.begin, depth.count);
          }
          multiply_scaled(product, job, loader, total);
          if ((rest -= depth.count) == 0) break;
        }
      },
      [](const Problem& product, const Tile& tile, Sums& total) {
        add_bias(product, tile, total);
        store_tile<BFloat16>(product.out.data[product.kind == Kind::kWgrad ? tile.group : 0],
                             product.epilogue.accumulate, tile, total);
      });
}

}  // namespace

void run_scaled(void* stream, const Problem& product) {
  launch_tiles<Shape>(
      size_of(product.a.dtype()) == 1 ? multiply_with_scales<uint8_t> : multiply_with_scales<BFloat16>,
      stream, product.kind == Kind::kWgrad ? oriented(product) : product);
}

}  // namespace turnout::gemm::sm80
