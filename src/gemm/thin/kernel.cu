// Both thin products in one pass over the wide rows, on any card. pass.h says what a block takes.
//
// The block streams its part through shared memory in steps of 16 rows, of which each warp takes 64 columns.
// A warp holds the factor and the gradient's accumulators of those columns in registers. The projection sums
// along the columns, so the warps add up their shares of it in shared memory, one step later.
#include "cuda/launch.h"
#include "cuda/packed.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "gemm/thin/stages.cuh"

namespace turnout::gemm::thin {
namespace {

// A group is cut into equal parts. The part has no rows if its index belongs to no group.
__device__ __forceinline__ Part find_part(const Pass& pass, int index, SharedMemory& shared) {
  if (threadIdx.x == 0) shared.part = {};
  __syncthreads();
  for (int i = threadIdx.x; i < pass.groups.count; i += kThreads) {
    const GroupSpan span = pass.groups.spans[i];
    const PartRange range = pass.parts_of(span);
    if (blockIdx.x == 0 && pass.of_groups != nullptr) pass.of_groups[span.group] = range;
    if (index < range.first || index >= range.first + range.count) continue;
    const auto start_of = [&](int64_t place) {
      return static_cast<int32_t>(place * span.rows / range.count);
    };
    const int32_t start = start_of(index - range.first);
    shared.part = {span.group, span.begin + start, start_of(index - range.first + 1) - start};
  }
  __syncthreads();
  return shared.part;
}

// With kActivates a warp's first four chunks are gates and the others their ups, or else they take turns at
// holding eight values that alternate.
template <typename T, bool kActivates>
class Block {
 public:
  __device__ __forceinline__ Block(const Pass& pass, SharedMemory& shared, const Part& part, int slice,
                                   int first_rank)
      : pass_(pass),
        part_(part),
        first_rank_(first_rank),
        first_column_(slice * pass.slice_width() + warp_index() * kOutputChunks * kChunk),
        wide_(address_of_chunk(shared, lane_index() % kStepRows, lane_index() / kStepRows)),
        thin_(held(ptx::shared_address(
            &shared.thin[0][lane_index() / 16 * 8 + lane_index() % 8][lane_index() / 8 % 2]))),
        mover_(pass, shared, part, lane_column(), first_rank),
        adder_(pass, shared, part, slice, first_rank) {}

  __device__ __forceinline__ void run() {
    const uint32_t steps = uniform(ceil_div(part_.rows, kStepRows));
    const bool projects = !kActivates && pass_.factor;
    const bool copies = !kActivates && pass_.copy && first_rank_ == 0;
    const bool accumulates = kActivates || pass_.thin;
    const auto load = [&](uint32_t step) {
      if (step < steps) mover_.load(step);
      ptx::cp_async_commit_group();
    };
#pragma unroll 1
    for (uint32_t step = 0; step < kStages - 1; ++step) load(step);
    if (projects) load_factor();
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      // After this barrier the step has landed, and all warps are done with the one before.
      ptx::cp_async_wait_group<kStages - 2>();
      __syncthreads();
      load(step + kStages - 1);
      if (copies) mover_.store_copy(step);
      if (projects) project(step);
      if (accumulates) accumulate(step);
      if (projects && step > 0) adder_.add(step - 1);
    }
    if (!projects) return;
    __syncthreads();
    adder_.add(steps - 1);
  }

  // Into [rank, width].
  __device__ __forceinline__ void store_gradient(const Matrix& sums) const {
    const int quarter = lane_index() % 4;
#pragma unroll
    for (int chunk = 0; chunk < kOutputChunks; ++chunk) {
      if (first_column_ + chunk * kChunk >= pass_.width) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* target =
            sums.at<float>(first_rank_ + 8 * half + lane_index() / 4, first_column_ + chunk * kChunk);
        const float2 pair{gradient_[chunk][2 * half], gradient_[chunk][2 * half + 1]};
        if (is_interleaved()) {
          target[quarter] = pair.x;
          target[4 + quarter] = pair.y;
        } else {
          reinterpret_cast<float2*>(target)[quarter] = pair;
        }
      }
    }
  }

 private:
  static constexpr int kOutputChunks = kActivates ? kWarpChunks / 2 : kWarpChunks;

  __device__ __forceinline__ bool is_interleaved() const {
    return kActivates && pass_.activation.interleaved;
  }

  // Where the chunk that this lane moves starts in a wide row, or -1 if there is none.
  __device__ __forceinline__ int64_t lane_column() const {
    const int chunk = lane_index() % kWarpChunks;
    const bool second = chunk >= kOutputChunks;
    const int64_t column = first_column_ + chunk % kOutputChunks * kChunk;
    if (column >= pass_.width || (second && !pass_.activation.gated)) return -1;
    return is_interleaved() ? 2 * column + (second ? kChunk : 0) : column + (second ? pass_.width : 0);
  }

  __device__ __forceinline__ void load_factor() {
    const Matrix factor = pass_.factor[part_.group];
#pragma unroll
    for (int chunk = 0; chunk < kOutputChunks; ++chunk) {
      const int column = first_column_ + chunk * kChunk + lane_index() % 4 * 2;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const T* pair = factor.at<T>(first_rank_ + 8 * half + lane_index() / 4, column);
        factor_[chunk][half] = column < pass_.width ? *reinterpret_cast<const uint32_t*>(pair) : 0;
      }
    }
  }

  // Rows 0 to 7 and 8 to 15 of an even chunk, and the same of the next.
  template <bool kTransposed>
  __device__ __forceinline__ void read_chunks(uint32_t (&to)[4], uint32_t step, int chunk) const {
    ptx::ldmatrix_x4<kTransposed>(to, (wide_ + step % kStages * kWideBytes) ^ (chunk * sizeof(uint4)));
  }

  __device__ __forceinline__ void project(uint32_t step) const {
    uint32_t rows[kOutputChunks / 2][4];
#pragma unroll
    for (int pair = 0; pair < kOutputChunks / 2; ++pair) read_chunks<false>(rows[pair], step, 2 * pair);
    float sums[2][4] = {};
#pragma unroll
    for (int pair = 0; pair < kOutputChunks / 2; ++pair) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        ptx::mma_m16n8k16<T>(sums[half], rows[pair], factor_[2 * pair][half], factor_[2 * pair + 1][half]);
    }
    adder_.leave(step, sums);
  }

  __device__ __forceinline__ void accumulate(uint32_t step) {
    uint32_t thin[4];
    ptx::ldmatrix_x4<true>(thin, thin_ + step % kStages * kThinBytes);
    uint32_t wide[kWarpChunks / 2][4];
#pragma unroll
    for (int pair = 0; pair < kWarpChunks / 2; ++pair) read_chunks<true>(wide[pair], step, 2 * pair);
#pragma unroll
    for (int pair = 0; pair < kOutputChunks / 2; ++pair) {
      if constexpr (kActivates) activate_words(wide[pair], wide[kOutputChunks / 2 + pair]);
      ptx::mma_m16n8k16<T>(gradient_[2 * pair], thin, wide[pair][0], wide[pair][1]);
      ptx::mma_m16n8k16<T>(gradient_[2 * pair + 1], thin, wide[pair][2], wide[pair][3]);
    }
  }

  // Lane l has column l / 4 of each chunk. If gates and ups alternate, even columns take a pair from the
  // first chunk and odd ones from the second, which store_gradient undoes.
  __device__ __forceinline__ void activate_words(uint32_t (&gates)[4], uint32_t (&ups)[4]) const {
    const Activation& activation = pass_.activation;
    if (activation.interleaved) {
      const bool odd = lane_index() / 4 % 2 != 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? gates[i] : ups[i], 4);
        gates[i] = odd ? other : gates[i];
        ups[i] = odd ? ups[i] : other;
      }
    }
    dispatch_activation(activation, [&]<Curve kCurve, bool kPlain>() {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 gate = cuda::unpack_pair<T>(gates[i]);
        const float2 up = cuda::unpack_pair<T>(ups[i]);
        gates[i] = cuda::pack_pair<T>(activate<kCurve, kPlain>(activation, gate.x, up.x).value,
                                      activate<kCurve, kPlain>(activation, gate.y, up.y).value);
      }
    });
  }

  const Pass& pass_;
  const Part part_;
  const int first_rank_;
  const int first_column_;  // of this warp
  const uint32_t wide_;     // what this lane gives ldmatrix
  const uint32_t thin_;
  const RowMover mover_;
  const ShareAdder adder_;
  uint32_t factor_[kOutputChunks][2] = {};
  float gradient_[kOutputChunks][4] = {};
};

// Gathered rows go slice after slice: each token is read k times, and one slice of all tokens stays in L2.
// Other rows are read in the order of memory.
template <typename T, bool kActivates>
__global__ void __launch_bounds__(kThreads, 2) multiply_thin(const __grid_constant__ Pass pass) {
  extern __shared__ __align__(128) char dynamic_shared[];
  auto& shared = *reinterpret_cast<SharedMemory*>(dynamic_shared);
  const int rank_steps = pass.rank / kRankStep;
  const int place = blockIdx.x / rank_steps;
  const int index = pass.gathered ? place % pass.parts() : place / pass.slices();
  const int slice = pass.gathered ? place / pass.parts() : place % pass.slices();
  ptx::await_previous_kernel();
  const Part part = find_part(pass, index, shared);
  if (part.rows == 0) return;
  for (int i = threadIdx.x; i < round_up(part.rows, kStepRows); i += kThreads)
    shared.source_rows[i] = i >= part.rows  ? -1
                            : pass.gathered ? pass.slots.token(part.begin + i)
                                            : part.begin + i;
  __syncthreads();
  Block<T, kActivates> block(pass, shared, part, slice, blockIdx.x % rank_steps * kRankStep);
  block.run();
  if (pass.thin) block.store_gradient(pass.part_sums[index]);
}

}  // namespace

void run_on_gpu(void* stream, const Pass& pass) {
  const cuda::LaunchShape shape{int64_t{pass.slices()} * pass.parts() * (pass.rank / kRankStep), kThreads,
                                sizeof(SharedMemory)};
  dispatch_half(pass.wide.dtype, [&]<typename T>() {
    cuda::launch(pass.activates ? multiply_thin<T, true> : multiply_thin<T, false>, shape, stream, pass);
  });
}

}  // namespace turnout::gemm::thin
