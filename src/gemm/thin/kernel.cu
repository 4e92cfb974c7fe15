// Both thin products in one pass over the wide rows, on any card. pass.h says what a block takes.
//
// The block streams its part through shared memory in steps of 16 rows, of which each warp takes 64 columns.
// A warp holds the factor and the gradient's accumulators of those columns in registers. The projection sums
// along the columns, so the warps add up their shares of it in shared memory, one step later.
#include "cuda/launch.h"
#include "cuda/packed.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/warp.h"
#include "gemm/thin/pass.h"

namespace turnout::gemm::thin {
namespace {

constexpr int kStepRows = 16;
constexpr int kChunk = 8;  // elements in 16 bytes
constexpr int kWarpChunks = 8;
constexpr int kWarps = kSliceColumns / (kWarpChunks * kChunk);
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLaneRows = kStepRows * kWarpChunks / kWarpSize;
constexpr int kStages = 4;
static_assert(kThreads == kStepRows * kRankStep);

struct Part {
  int32_t group;
  int32_t begin;
  int32_t rows;
};

struct SharedMemory {
  uint4 wide[kStages][kWarps][kStepRows][kWarpChunks];  // swizzled against bank conflicts
  uint4 thin[kStages][kStepRows][kRankStep / kChunk];
  float4 shares[2][kWarps][2][kWarpSize];
  alignas(16) int32_t source_rows[kMostPartRows];  // -1 from the part's end to the end of its last step
  Part part;
};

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

// For rows that are not aligned.
__device__ __noinline__ void copy_elements(uint4& to, const void* from, int64_t stride, bool exists) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    reinterpret_cast<uint16_t*>(&to)[i] = exists ? static_cast<const uint16_t*>(from)[i * stride] : 0;
}

// With kActivates a warp's first four chunks are gates and the others their ups, or else they take turns at
// holding eight values that alternate.
template <typename T, bool kActivates>
class Block {
 public:
  __device__ __forceinline__ Block(const Pass& pass, SharedMemory& shared, const Part& part, int slice,
                                   int first_rank)
      : pass_(pass),
        shared_(shared),
        part_(part),
        slice_(slice),
        first_rank_(first_rank),
        first_column_(slice * pass.slice_width() + warp_index() * kOutputChunks * kChunk) {}

  __device__ __forceinline__ void run() {
    const int steps = ceil_div(part_.rows, kStepRows);
    for (int i = threadIdx.x; i < steps * kStepRows; i += kThreads) {
      const int row = part_.begin + i;
      shared_.source_rows[i] = i >= part_.rows ? -1 : pass_.gathered ? pass_.slots.token(row) : row;
    }
    if (projects()) load_factor();
    __syncthreads();
    const T* source = lane_source();
#pragma unroll 1
    for (int step = 1 - kStages; step <= steps; ++step) {
      // After this barrier the step has landed, and all warps are done with the one before.
      if (step >= 0) {
        ptx::cp_async_wait_group<kStages - 2>();
        __syncthreads();
      }
      if (step + kStages - 1 < steps) load_step(step + kStages - 1, source);
      ptx::cp_async_commit_group();
      if (step > 0 && projects()) add_shares(step - 1);
      if (step < 0 || step == steps) continue;
      if (!kActivates && pass_.copy && first_rank_ == 0) store_copy(step);
      if (projects()) project(step);
      if (pass_.thin) accumulate(step);
    }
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

  __device__ __forceinline__ bool projects() const { return !kActivates && pass_.factor; }
  __device__ __forceinline__ bool is_interleaved() const {
    return kActivates && pass_.activation.interleaved;
  }

  __device__ __forceinline__ uint4& chunk_at(int step, int row, int chunk) const {
    return shared_.wide[step % kStages][warp_index()][row][chunk ^ (row % 8)];
  }

  // A lane copies one chunk of a few consecutive rows.
  __device__ __forceinline__ static int first_lane_row() { return lane_index() / kWarpChunks * kLaneRows; }
  __device__ __forceinline__ uint4& lane_chunk(int step, int i) const {
    return chunk_at(step, first_lane_row() + i, lane_index() % kWarpChunks);
  }

  // Of the chunk that this lane copies in each of its rows, or null if there is none.
  __device__ __forceinline__ const T* lane_source() const {
    const int chunk = lane_index() % kWarpChunks;
    const bool second = chunk >= kOutputChunks;
    int64_t column = first_column_ + chunk % kOutputChunks * kChunk;
    if (column >= pass_.width || (second && !pass_.activation.gated)) return nullptr;
    if (is_interleaved()) column *= 2;
    if (second) column += is_interleaved() ? kChunk : pass_.width;
    return static_cast<const T*>(pass_.wide.data) + column * pass_.wide.col_stride;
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

  // What does not exist arrives as zeros.
  __device__ __forceinline__ void load_step(int step, const T* source) const {
    const int4 four =
        *reinterpret_cast<const int4*>(&shared_.source_rows[step * kStepRows + first_lane_row()]);
    const int rows[kLaneRows] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const bool exists = source != nullptr && rows[i] >= 0;
      const void* chunk = exists ? source + rows[i] * pass_.wide.row_stride : pass_.wide.data;
      if (pass_.is_aligned) {
        ptx::cp_async_or_zero(ptx::shared_address(&lane_chunk(step, i)), chunk, exists);
      } else {
        copy_elements(lane_chunk(step, i), chunk, pass_.wide.col_stride, exists);
      }
    }
    if (warp_index() != 0 || !pass_.thin) return;
    const int row = step * kStepRows + lane_index() / 2;
    ptx::cp_async_or_zero(
        ptx::shared_address(&shared_.thin[step % kStages][lane_index() / 2][lane_index() % 2]),
        pass_.thin.at<T>(part_.begin + min(row, part_.rows - 1), first_rank_ + lane_index() % 2 * kChunk),
        row < part_.rows);
  }

  __device__ __forceinline__ void store_copy(int step) const {
    const int column = first_column_ + lane_index() % kWarpChunks * kChunk;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = step * kStepRows + first_lane_row() + i;
      ptx::st_streaming_if(
          row < part_.rows && column < pass_.width,
          static_cast<T*>(pass_.copy.data) + (part_.begin + row) * pass_.copy.row_stride + column,
          lane_chunk(step, i));
    }
  }

  // Rows 0 to 7 and 8 to 15 of a chunk, and the same of the next.
  template <bool kTransposed>
  __device__ __forceinline__ void read_chunks(uint32_t (&to)[4], int step, int chunk) const {
    ptx::ldmatrix_x4<kTransposed>(
        to, ptx::shared_address(&chunk_at(step, lane_index() % kStepRows, chunk + lane_index() / kStepRows)));
  }

  __device__ __forceinline__ void project(int step) const {
    float sums[2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kOutputChunks; chunk += 2) {
      uint32_t rows[4];
      read_chunks<false>(rows, step, chunk);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        ptx::mma_m16n8k16<T>(sums[half], rows, factor_[chunk][half], factor_[chunk + 1][half]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      shared_.shares[step % 2][warp_index()][half][lane_index()] = {sums[half][0], sums[half][1],
                                                                    sums[half][2], sums[half][3]};
  }

  // A thread takes one value of the step's [16, 16].
  __device__ __forceinline__ void add_shares(int step) const {
    float sum = 0.0F;
#pragma unroll
    for (const auto& share : shared_.shares[step % 2])
      sum += reinterpret_cast<const float*>(share)[threadIdx.x];
    const int value = threadIdx.x % 4;
    const int owner = threadIdx.x / 4 % kWarpSize;
    const int row = step * kStepRows + owner / 4 + value / 2 * 8;
    const int rank = first_rank_ + threadIdx.x / (4 * kWarpSize) * 8 + owner % 4 * 2 + value % 2;
    if (row < part_.rows)
      pass_.row_sums[(int64_t{slice_} * pass_.groups.rows + part_.begin + row) * pass_.rank + rank] = sum;
  }

  __device__ __forceinline__ void accumulate(int step) {
    const int lane = lane_index();
    uint32_t thin[4];
    ptx::ldmatrix_x4<true>(
        thin, ptx::shared_address(&shared_.thin[step % kStages][lane / 16 * 8 + lane % 8][lane / 8 % 2]));
#pragma unroll
    for (int chunk = 0; chunk < kOutputChunks; chunk += 2) {
      uint32_t wide[4];
      read_chunks<true>(wide, step, chunk);
      if constexpr (kActivates) {
        uint32_t ups[4];
        read_chunks<true>(ups, step, kOutputChunks + chunk);
        activate_words(wide, ups);
      }
      ptx::mma_m16n8k16<T>(gradient_[chunk], thin, wide[0], wide[1]);
      ptx::mma_m16n8k16<T>(gradient_[chunk + 1], thin, wide[2], wide[3]);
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
  SharedMemory& shared_;
  const Part part_;
  const int slice_;
  const int first_rank_;
  const int first_column_;  // of this warp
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
  const int index = pass.by_slices ? place % pass.parts() : place / pass.slices();
  const int slice = pass.by_slices ? place / pass.parts() : place % pass.slices();
  ptx::await_previous_kernel();
  const Part part = find_part(pass, index, shared);
  if (part.rows == 0) return;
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
