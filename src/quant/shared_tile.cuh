// A tile of the input in shared memory, from which a block's threads take runs along rows or down columns.
// Either way eight consecutive lanes hold the eight runs of one line.
#pragma once

#include <cstdint>
#include <utility>

#include "cuda/packed.cuh"
#include "cuda/ptx/copy.cuh"
#include "quant/blocks.h"
#include "quant/jobs.h"
#include "quant/words.h"

namespace turnout::quant {

// A thread per line spreads its fixed costs over 128 elements. Six 16-bit tiles fit on a Hopper SM.
inline constexpr int kTileThreads = kTileSide;
inline constexpr int kTilesPerSm = 6;

template <typename T>
class SharedTile {
 public:
  // Elements outside the part are zero.
  __device__ void start_loading(const QuantizeJob& job, const Tile& tile, bool aligned) {
    if (job.order != nullptr) return gather(job, tile, aligned);
    Matrix x = QuantizedTensor::values_of(job.x, tile.part);
    x.data = x.at<T>(tile.row, tile.col);
    const int cols = static_cast<int>(x.cols) - tile.col;
    if (aligned) {
      load_chunks(x, tile.rows(), cols);
    } else {
      load_elements(x, tile.rows(), cols);
    }
  }

  __device__ void finish_loading() const {
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
    __syncthreads();
  }

  // kCount consecutive elements of a row, within one chunk.
  template <int kCount>
  __device__ void read(int row, int col, float* to) const {
    read_at<kCount>(offset_of(row, col), to);
  }

  // Calls body(run, line, run_index).
  template <typename Body>
  __device__ void for_each_row_run(Body&& body) const {
    const int run_index = threadIdx.x % kRunsPerTile;
    const int top = threadIdx.x / kRunsPerTile % kLinesAtOnce;
    const uint32_t start = offset_of(top, run_index * kRunLength);
#pragma unroll 1
    for (int first = 0; first < kTileSide; first += kLinesAtOnce) {
      const int line = first + top;
      Run run;
#pragma unroll
      for (int i = 0; i < kRunLength; i += kChunk) {
        read_at<kChunk>(rows_below(start ^ (i * sizeof(T)), first), run.values + i);
      }
      body(run, line, run_index);
    }
  }

  // The same down columns, which a thread takes in pairs so as to read whole words.
  template <typename Body>
  __device__ void for_each_column_run(Body&& body) const {
    const int run_index = threadIdx.x % kRunsPerTile;
#pragma unroll 1
    for (int first = 0; first < kTileSide; first += 2 * kLinesAtOnce) {
      const int line = first + threadIdx.x / kRunsPerTile * 2;
      const uint32_t top = offset_of(run_index * kRunLength, line);
      Run runs[2];
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        float pair[2];
        read_at<2>(top + i * kRowBytes, pair);
        runs[0].values[i] = pair[0];
        runs[1].values[i] = pair[1];
      }
      body(runs[0], line, run_index);
      body(runs[1], line + 1, run_index);
    }
  }

  // Replaces a run that this thread was given. Columns come in pairs, so the neighbour has been read too.
  __device__ void replace_column_run(const Pairs& run, int line, int run_index) {
    static_assert(std::is_same_v<T, BFloat16>);
    const uint32_t top = offset_of(run_index * kRunLength, line);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i)
      store_aligned<Bits>(bytes_ + top + i * kRowBytes, run.words[i / 2] >> (i % 2 * 16));
  }

  // In whole chunks, once all threads have replaced their runs.
  __device__ void store(const Matrix& to) const {
    const int col = threadIdx.x % kChunksPerRow * kChunk;
    const int top = threadIdx.x / kChunksPerRow % kRowsAtOnce;
    const int rows = col < to.cols ? static_cast<int>(to.rows) : 0;
    const uint32_t start = offset_of(top, col);
    T* target = static_cast<T*>(to.data) + top * to.row_stride + col;
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kTileSide; first += kRowsAtOnce, target += kRowsAtOnce * to.row_stride) {
      if (first + top < rows)
        __stcs(reinterpret_cast<uint4*>(target), load_aligned<uint4>(bytes_ + rows_below(start, first)));
    }
  }

 private:
  static constexpr int kChunk = cuda::kVectorLength<T>;
  static constexpr int kChunksPerRow = kTileSide / kChunk;
  static constexpr int kRowsAtOnce = kTileThreads / kChunksPerRow;
  static constexpr int kLinesAtOnce = kTileThreads / kRunsPerTile;
  static constexpr int kRowBytes = kTileSide * sizeof(T);

  // The 16-byte chunks of a row are permuted so that the eight runs of a line start in different banks: along
  // a row by the first term, and down a column by the second.
  __device__ static uint32_t offset_of(uint32_t row, uint32_t col) {
    const uint32_t chunk = col / kChunk;
    return row * kRowBytes + (chunk ^ (chunk / 8) ^ (row / kRunLength)) * 16 + col % kChunk * sizeof(T);
  }

  // From an offset in row r < 16 to the same column of row r + rows, where r + rows % 16 < 16.
  __device__ static uint32_t rows_below(uint32_t offset, uint32_t rows) {
    return (offset ^ (rows / kRunLength * 16)) + rows * kRowBytes;
  }

  template <int kCount>
  __device__ void read_at(uint32_t offset, float* to) const {
    const auto from = load_aligned<Words<kCount * sizeof(T)>>(bytes_ + offset);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        to[i] = __uint_as_float(from.words[i]);
      } else {
        const float2 pair = cuda::unpack_pair<T>(from.words[i / 2]);
        to[i] = i % 2 == 0 ? pair.x : pair.y;
      }
    }
  }

  // source(first) gives the thread's chunk of the kRowsAtOnce rows from `first` on.
  template <typename Source>
  __device__ void copy_chunks(int rows, int cols, Source&& source) {
    const int col = threadIdx.x % kChunksPerRow * kChunk;
    const int top = threadIdx.x / kChunksPerRow % kRowsAtOnce;
    const uint32_t start = offset_of(top, col);
    const auto copy = [&, base = ptx::shared_address(bytes_)](int first, uint32_t bytes) {
      ptx::cp_async_16(base + rows_below(start, first), source(first), bytes);
    };
    // A copy of constant size takes a third of the instructions.
    if (rows == kTileSide && cols >= kTileSide) {
#pragma unroll
      for (int first = 0; first < kTileSide; first += kRowsAtOnce) copy(first, 16);
      return;
    }
    const uint32_t bytes = clamp(cols - col, 0, int{kChunk}) * sizeof(T);
#pragma unroll 4
    for (int first = 0; first < kTileSide; first += kRowsAtOnce) copy(first, first + top < rows ? bytes : 0);
  }

  __device__ void load_chunks(const Matrix& x, int rows, int cols) {
    const T* next = static_cast<const T*>(x.data) + threadIdx.x / kChunksPerRow % kRowsAtOnce * x.row_stride +
                    threadIdx.x % kChunksPerRow * kChunk;
    copy_chunks(rows, cols,
                [&](int /*first*/) { return std::exchange(next, next + kRowsAtOnce * x.row_stride); });
  }

  __device__ void gather(const QuantizeJob& job, const Tile& tile, bool aligned) {
    const Matrix& x = job.x.first;
    const int rows = tile.rows();
    const int cols = static_cast<int>(x.cols) - tile.col;
    const int own = threadIdx.x;
    sources_[own] = x.at<T>(job.source_row(tile.part.first_row + tile.row + min(own, rows - 1)), tile.col);
    __syncthreads();
    if (!aligned) {
#pragma unroll 4
      for (int row = 0; row < kTileSide; ++row) {
        store_aligned<Bits>(bytes_ + offset_of(row, own),
                            row < rows && own < cols
                                ? __ldg(reinterpret_cast<const Bits*>(sources_[row] + own * x.col_stride))
                                : 0);
      }
      return;
    }
    const int col = own % kChunksPerRow * kChunk;
    const int top = own / kChunksPerRow;
    copy_chunks(rows, cols, [&](int first) { return sources_[first + top] + col; });
  }

  // A thread walks one row or column, so that lanes lie along whichever axis is denser in memory.
  __device__ void load_elements(const Matrix& x, int rows, int cols) {
    const bool walks_down = x.col_stride <= x.row_stride;
    const int own = threadIdx.x;
    const int steps = walks_down ? (own < cols ? rows : 0) : (own < rows ? cols : 0);
    const int64_t step = walks_down ? x.row_stride : x.col_stride;
    const Bits* source = walks_down ? x.at<Bits>(0, own) : x.at<Bits>(own, 0);
#pragma unroll 1
    for (int first = 0; first < kTileSide; first += kRunLength) {
      const uint32_t start = walks_down ? offset_of(first, own) : offset_of(own, first);
#pragma unroll
      for (int i = 0; i < kRunLength; ++i, source += step) {
        const uint32_t offset = walks_down ? start + i * kRowBytes : start ^ (i * sizeof(T));
        store_aligned<Bits>(bytes_ + offset, first + i < steps ? __ldg(source) : 0);
      }
    }
  }

  using Bits = std::conditional_t<std::is_same_v<T, float>, float, uint16_t>;

  alignas(16) uint8_t bytes_[kTileSide * kRowBytes];
  const T* sources_[kTileSide];  // of gathered rows
};

}  // namespace turnout::quant
