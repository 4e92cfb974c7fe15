// Operands on their way into shared memory.
//
// A product sums along its depth. A panel holds 64 lines of an operand, that is rows of the left one or
// columns of the right one, for 64 bytes of depth. It keeps the order of global memory: by line if a line is
// contiguous there, and otherwise by depth. Each thread copies two 16-byte chunks of it, and whatever does
// not exist becomes zero.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "gemm/operands.h"
#include "gemm/sm80/octets.cuh"

namespace turnout::gemm::sm80 {

inline constexpr int kPanelLines = 64;
inline constexpr int kLineChunks = 4;
inline constexpr int kCopyThreads = 128;
inline constexpr int kThreadChunks = kPanelLines * kLineChunks / kCopyThreads;

template <typename T>
inline constexpr int kPanelDepth = kLineChunks * cuda::kVectorLength<T>;

struct Panel {
  uint4 chunks[kPanelLines * kLineChunks];
};

enum class Order : uint8_t { kByLine, kByDepth };

// The index of an element's chunk. Chunks are permuted so that eight which are read together lie in different
// banks: the index's low bits are combined with higher ones by exclusive or.
template <typename T, Order kOrder>
__device__ __forceinline__ unsigned chunk_of(unsigned line, unsigned depth) {
  constexpr unsigned kLength = cuda::kVectorLength<T>;
  if constexpr (kOrder == Order::kByLine) {
    return line * kLineChunks + ((depth / kLength) ^ (line / 2 % kLineChunks));
  } else {
    return depth * (kPanelLines / kLength) +
           ((line / kLength) ^ (sizeof(T) == 2 ? depth % 8 : depth % 4 * 2));
  }
}

template <typename T>
struct ChunkCopy {
  uint4* target;
  const T* source;
  int count;
};

template <typename T>
__device__ __forceinline__ void copy_chunks(const ChunkCopy<T> (&copies)[kThreadChunks], bool aligned,
                                            int64_t stride) {
  // A partial chunk goes by elements: compute-sanitizer takes cp.async to read the whole of it.
  int counts = 0;
#pragma unroll
  for (const ChunkCopy<T>& copy : copies) counts |= copy.count;
  if (aligned && counts % cuda::kVectorLength<T> == 0) {
#pragma unroll
    for (const ChunkCopy<T>& copy : copies) {
      ptx::cp_async_16(ptx::shared_address(copy.target), copy.source, copy.count * sizeof(T));
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < cuda::kVectorLength<T>; ++i) {
    T elements[kThreadChunks];
#pragma unroll
    for (int c = 0; c < kThreadChunks; ++c)
      elements[c] = i < copies[c].count ? copies[c].source[i * stride] : T{};
#pragma unroll
    for (int c = 0; c < kThreadChunks; ++c) reinterpret_cast<T*>(copies[c].target)[i] = elements[c];
  }
}

// The lines from `first` on, of which `count` exist. That may be none, or more than a panel has.
struct Lines {
  int64_t first;
  int count;

  __device__ Lines next_panel() const { return {first + kPanelLines, count - kPanelLines}; }
};

// Copies successive panels of a matrix [lines, depth].
template <typename T>
class LineLoader {
 public:
  static constexpr Order kOrder = Order::kByLine;

  __device__ __forceinline__ LineLoader(const SortedRows& source, Lines lines)
      : stride_(source.matrix.col_stride), aligned_(source.matrix.rows_aligned()) {
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      const bool exists = line(i) < lines.count;
      const int32_t row = exists ? source.source_row(static_cast<int32_t>(lines.first + line(i))) : 0;
      next_[i] = source.matrix.at<T>(row, depth());
      left_[i] = exists ? static_cast<int>(source.matrix.cols) - depth() : 0;
    }
  }

  __device__ __forceinline__ void copy_next(Panel& panel) {
    ChunkCopy<T> copies[kThreadChunks];
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      copies[i] = {&panel.chunks[chunk_of<T, kOrder>(line(i), depth())], next_[i],
                   clamp(left_[i], 0, kLength)};
      next_[i] += kPanelDepth<T> * stride_;
      left_[i] = max(left_[i] - kPanelDepth<T>, 0);
    }
    copy_chunks(copies, aligned_, stride_);
  }

 private:
  static constexpr int kLength = cuda::kVectorLength<T>;
  static __device__ int line(int i) { return (threadIdx.x % kCopyThreads + i * kCopyThreads) / kLineChunks; }
  static __device__ int depth() { return threadIdx.x % kLineChunks * kLength; }

  const T* next_[kThreadChunks];
  int left_[kThreadChunks];
  int64_t stride_;
  bool aligned_;
};

// Copies successive panels of `row_count` rows of a matrix [depth, lines].
template <typename T>
class DepthLoader {
 public:
  static constexpr Order kOrder = Order::kByDepth;

  __device__ __forceinline__ DepthLoader(const SortedRows& source, Lines lines, int32_t first_row,
                                         int32_t row_count)
      : source_(source),
        column_(source.matrix.at<T>(0, lines.first + line())),
        count_(clamp(lines.count - line(), 0, kLength)),
        aligned_(source.matrix.columns(lines.first, 0).rows_aligned()),
        end_(first_row + row_count),
        left_(row_count) {
    look_ahead();
  }

  __device__ __forceinline__ void copy_next(Panel& panel) {
    ChunkCopy<T> copies[kThreadChunks];
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      const bool exists = depth(i) < left_;
      uint32_t row = exists ? end_ - left_ + depth(i) : 0;
      if (source_.gather) row = slots_[i] / source_.slots.k;
      copies[i] = {&panel.chunks[chunk_of<T, kOrder>(line(), depth(i))],
                   column_ + row * source_.matrix.row_stride, exists ? count_ : 0};
    }
    copy_chunks(copies, aligned_, source_.matrix.col_stride);
    left_ -= kPanelDepth<T>;
    look_ahead();
  }

 private:
  static constexpr int kLength = cuda::kVectorLength<T>;
  static constexpr int kRowChunks = kPanelLines / kLength;
  static __device__ int line() { return threadIdx.x % kRowChunks * kLength; }
  static __device__ int depth(int i) { return (threadIdx.x % kCopyThreads + i * kCopyThreads) / kRowChunks; }

  // A gathered panel's slots are loaded one step early, so that its copies need not wait for them.
  __device__ __forceinline__ void look_ahead() {
    if (!source_.gather) return;
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      slots_[i] = depth(i) < left_ ? source_.slots.order[end_ - left_ + depth(i)] : 0;
    }
  }

  SortedRows source_;
  const T* column_;
  int count_;
  bool aligned_;
  int32_t end_;
  int32_t left_;
  uint32_t slots_[kThreadChunks] = {};
};

}  // namespace turnout::gemm::sm80
