// A term's operands on their way into shared memory, a step at a time.
//
// Depth past the end becomes zero. Lines past the end are left as they were, since they reach no result. A
// loader of regular operands has
//
//   copy<order of the right operand>(stage, slab)   of the next step, unless there is none
//   advance<the same>()                             after all its slabs
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/memory.cuh"
#include "gemm/sm80/slabs.cuh"
#include "gemm/sm80/work.cuh"

namespace turnout::gemm::sm80 {

template <typename Shape>
struct Slabs {
  static constexpr int kLeft = Shape::kRows / kSlabRuns;
  static constexpr int kHalf = Shape::kHalfCols / kSlabRuns;
  static constexpr int kAll = kLeft + 2 * kHalf;
};

template <typename T>
__device__ __forceinline__ const char* address_of(const Source& source, int group, int64_t run,
                                                  int64_t along) {
  const Matrix& first = source.runs.first;
  return static_cast<const char*>(first.data) +
         (group * source.runs.stride + run * first.row_stride + along * first.col_stride) *
             int64_t{sizeof(T)};
}

// Where a thread's chunks of the next step of a regular operand lie.
template <typename T>
struct Cursor {
  const char* start;
  uint32_t run_bytes;
  int32_t lines;

  __device__ __forceinline__ Cursor(const Source& source, int group, int32_t run, int32_t along,
                                    int32_t lines)
      : start(address_of<T>(source, group, run, along) + own_thread() % kRunChunks * kChunkBytes),
        run_bytes(lines > 0 ? static_cast<uint32_t>(source.runs.first.row_stride * sizeof(T)) : 0),
        lines(lines) {}

  // This thread's chunk of one of the operand's slabs, from the given run. The step has `depth`. With
  // kRepeats, a run that does not exist has been replaced by one that does, which saves a test.
  template <Order kOrder, bool kRepeats>
  __device__ __forceinline__ void copy(OwnChunk<T> own, int slab, uint32_t run, int32_t depth,
                                       uint32_t target) const {
    const char* chunk =
        start + ptx::mul_wide(run, run_bytes) + slab_origin<T>(kOrder, slab).along(kOrder) * sizeof(T);
    const Place place = own.place(kOrder, slab);
    ptx::cp_async_or_zero_if(kRepeats ? run_bytes != 0 : place.line < lines, target + own.offset(kOrder),
                             chunk, place.depth < depth);
  }

  // Since the stride can change too, the compiler leaves each address as one multiply-add. Otherwise it would
  // keep all the products in registers.
  __device__ __forceinline__ void stop_if(bool ended) {
    if (ended) lines = run_bytes = 0;
  }
};

// For a left operand by line, which may be gathered, and a right one in either order.
template <typename T, typename Shape>
class LineLoader {
 public:
  using Element = T;
  static constexpr Order kLeftOrder = Order::kByLine;
  static constexpr bool kTakesLines = true;
  static constexpr bool kTakesDepths = sizeof(T) > 1;

  __device__ __forceinline__ explicit LineLoader(const Job& job)
      : left_(job.term.left, 0, 0, job.depth.begin, job.tile.rows),
        right_{cursor_of(job, 0), cursor_of(job, 1)},
        depth_(job.depth.count) {
#pragma unroll
    for (int slab = 0; slab < kLeftSlabs; ++slab) {
      rows_[slab] = job.tile.first_row + min(own_.place(kLeftOrder, slab).line, job.tile.rows - 1);
      if (job.term.left.gathered && job.tile.rows > 0) rows_[slab] = job.slot(rows_[slab]);
    }
#pragma unroll
    for (int slab = 0; slab < 2 * kHalfSlabs; ++slab)
      lines_[slab] =
          min(own_.place(Order::kByLine, slab % kHalfSlabs).line, right_[slab / kHalfSlabs].lines - 1);
    if (job.term.left.gathered) {
#pragma unroll
      for (uint32_t& row : rows_) row = job.token_of(row);
    }
    stop_at_end();
  }

  template <Order kRight>
  __device__ __forceinline__ void copy(uint32_t stage, int slab) const {
    const uint32_t target = stage + slab * kSlabBytes;
    if (slab < kLeftSlabs)
      return left_.template copy<kLeftOrder, kRepeats>(own_, slab, rows_[slab], depth_, target);
    slab -= kLeftSlabs;
    constexpr bool kRepeatsRight = kRepeats && kRight == Order::kByLine;
    const uint32_t run = kRepeatsRight ? lines_[slab] : own_.place(kRight, slab % kHalfSlabs).run(kRight);
    right_[slab / kHalfSlabs].template copy<kRight, kRepeatsRight>(own_, slab % kHalfSlabs, run, depth_,
                                                                   target);
  }

  template <Order kRight>
  __device__ __forceinline__ void advance() {
    depth_ -= kStepDepth<T>;
    left_.start += kStepBytes;
#pragma unroll
    for (Cursor<T>& right : right_)
      right.start += kRight == Order::kByLine ? kStepBytes : uint64_t{right.run_bytes} * kStepDepth<T>;
    stop_at_end();
  }

 private:
  static constexpr int kLeftSlabs = Slabs<Shape>::kLeft;
  static constexpr int kHalfSlabs = Slabs<Shape>::kHalf;
  static constexpr bool kRepeats = std::is_same_v<Shape, WideTile>;  // the others often have few rows

  static __device__ __forceinline__ Cursor<T> cursor_of(const Job& job, int half) {
    const Order order = job.term.right_order;
    const Source& source = job.term.right[half];
    const Place first{job.tile.first_line, job.depth.begin};
    return {source, job.tile.group, first.run(order), first.along(order), source.lines(order) - first.line};
  }

  __device__ __forceinline__ void stop_at_end() {
    left_.stop_if(depth_ <= 0);
    right_[0].stop_if(depth_ <= 0);
    right_[1].stop_if(depth_ <= 0);
  }

  OwnChunk<T> own_;
  Cursor<T> left_;
  Cursor<T> right_[2];
  uint32_t rows_[kLeftSlabs];
  uint32_t lines_[2 * kHalfSlabs];  // of the right operand
  int32_t depth_;                   // that is still to be copied
};

// For two operands by depth, of which either may be gathered, as a wgrad has them.
template <typename T, typename Shape>
class DepthLoader {
 public:
  using Element = T;
  static constexpr Order kLeftOrder = Order::kByDepth;
  static constexpr bool kTakesLines = false;
  static constexpr bool kTakesDepths = true;

  __device__ __forceinline__ explicit DepthLoader(const Job& job)
      : params_(job.params),
        left_(job.term.left, 0, 0, job.tile.first_row, job.tile.rows),
        right_(job.term.right[0], 0, 0, job.tile.first_line,
               job.term.right[0].lines(kLeftOrder) - job.tile.first_line),
        row_(job.depth.begin + own_.place(kLeftOrder).depth),
        depth_(job.depth.count) {
    load_slots(0);
    prepare_step();
  }

  template <Order kOrder>
  __device__ __forceinline__ void copy(uint32_t stage, int slab) const {
    const bool is_left = slab < Slabs<Shape>::kLeft;
    const int in_operand = is_left ? slab : slab - Slabs<Shape>::kLeft;
    const uint32_t mask = params_.gather_masks[is_left ? 0 : 1];
    const uint32_t run = (tokens_[slab % kRuns] & mask) | ((row_ + slab % kRuns * kSlabRuns) & ~mask);
    (is_left ? left_ : right_)
        .template copy<kOrder, false>(own_, in_operand, run, depth_, stage + slab * kSlabBytes);
  }

  template <Order kOrder>
  __device__ __forceinline__ void advance() {
    depth_ -= kStepDepth<T>;
    row_ += kStepDepth<T>;
    prepare_step();
  }

 private:
  static constexpr int kRuns = kStepDepth<T> / kSlabRuns;

  // For the step that is this much deeper.
  __device__ __forceinline__ void load_slots(int ahead) {
    const int32_t depth = (depth_ - ahead) & (params_.gather_masks[0] | params_.gather_masks[1]);
    const int32_t* slots = params_.product.slots.order + row_;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (own_.place(kLeftOrder, i).depth < depth) next_slots_[i] = slots[ahead + i * kSlabRuns];
    }
  }

  // Slots are loaded a step early, so that the copies need not wait for them.
  __device__ __forceinline__ void prepare_step() {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) tokens_[i] = params_.slots_per_token.divide(next_slots_[i]);
    load_slots(kStepDepth<T>);
    left_.stop_if(depth_ <= 0);
    right_.stop_if(depth_ <= 0);
  }

  const Params& params_;
  OwnChunk<T> own_;
  Cursor<T> left_;
  Cursor<T> right_;
  uint32_t row_;   // this thread's first in the next step
  int32_t depth_;  // that is still to be copied
  uint32_t tokens_[kRuns];
  uint32_t next_slots_[kRuns] = {};
};

// The first `count` elements of a chunk, and zeros.
template <typename T>
__device__ __forceinline__ uint4 load_chunk(const char* first, int64_t stride, int count) {
  using Bits =
      std::conditional_t<sizeof(T) == 1, uint8_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;
  constexpr int kPerWord = sizeof(uint32_t) / sizeof(T);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < cuda::kVectorLength<T>; ++i) {
    const uint32_t bits = i < count ? reinterpret_cast<const Bits*>(first)[i * stride] : 0;
    words[i / kPerWord] |= bits << (i % kPerWord * 8 * sizeof(T));
  }
  return {words[0], words[1], words[2], words[3]};
}

// The first step of `depth`, for operands of any strides and alignment.
template <typename T, typename Shape>
__device__ __forceinline__ void copy_irregular_step(const Job& job, Order left_order, Depth depth,
                                                    char* stage) {
  const Term& term = job.term;
  const Tile& tile = job.tile;
  constexpr int kLeft = Slabs<Shape>::kLeft;
  constexpr int kHalf = Slabs<Shape>::kHalf;
  const OwnChunk<T> chunk;
#pragma unroll 1
  for (int slab = 0; slab < Slabs<Shape>::kAll; ++slab) {
    const bool is_left = slab < kLeft;
    const Source& source = is_left ? term.left : term.right[(slab - kLeft) / kHalf];
    const Order order = is_left ? left_order : term.right_order;
    const Place own = chunk.place(order, is_left ? slab : (slab - kLeft) % kHalf);
    const Place left{(is_left ? tile.rows : source.lines(order) - tile.first_line) - own.line,
                     depth.count - own.depth};
    if (left.line <= 0) continue;
    const Place place{(is_left ? tile.first_row : tile.first_line) + own.line, depth.begin + own.depth};
    const int count = left.depth > 0 ? left.along(order) : 0;
    const int32_t run =
        source.gathered && count > 0 ? job.token_of(job.slot(place.run(order))) : place.run(order);
    const char* first = address_of<T>(source, tile.group, run, place.along(order));
    const int64_t stride = source.runs.first.col_stride;
    auto* target = reinterpret_cast<uint4*>(stage + slab * kSlabBytes + chunk.offset(order));
    // A partial chunk goes by elements: compute-sanitizer takes cp.async to read the whole of it.
    if (count >= cuda::kVectorLength<T> && stride == 1 &&
        reinterpret_cast<uintptr_t>(first) % kChunkBytes == 0) {
      ptx::cp_async_16(ptx::shared_address(target), first);
    } else {
      *target = load_chunk<T>(first, stride, count);
    }
  }
}

}  // namespace turnout::gemm::sm80
