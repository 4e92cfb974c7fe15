// What becomes of a tile's accumulators.
//
// Factors and biases are applied where the accumulators are. These then pass through the last stage of shared
// memory, some rows at a time, after which a thread has the same octet of columns in each of its rows.
#pragma once

#include <cstdint>

#include "gemm/sm80/epilogues.cuh"
#include "gemm/sm80/fragments.cuh"
#include "gemm/sm80/work.cuh"

namespace turnout::gemm::sm80 {

// Sets each accumulator to combine(it, value_of(its column of p)).
template <typename T, typename Shape, typename ValueOf, typename Combine>
__device__ __forceinline__ void combine_columns(const Problem& product, const Tile& tile,
                                                Accumulators<T, Shape>& accumulators, ValueOf&& value_of,
                                                Combine&& combine) {
  const uint32_t thread = own_thread();
  float* values = tile_memory<Shape>().values[0];
  const bool halves = pairs_halves(product);
  const int64_t lines = halves ? product.output_width() : product.product_width();
  const int64_t line = tile.first_line + thread % (halves ? Shape::kHalfCols : Shape::kCols);
  const bool is_up = halves && thread >= Shape::kHalfCols;
  values[thread] = line < lines ? value_of(line + (is_up ? lines : 0)) : 0.0F;
  sync_block();
#pragma unroll
  for (int j = 0; j < 2 * accumulators.kAcross; ++j) {
    const float value = values[accumulators.col(thread, j / 2, j % 2)];
#pragma unroll
    for (int i = 0; i < 2 * accumulators.kDown; ++i) {
      float& sum = accumulators.values[i / 2][j / 2][i % 2 * 2 + j % 2];
      sum = combine(sum, value);
    }
  }
  sync_block();
}

template <typename Sums>
__device__ __forceinline__ void apply_factors(const Problem& product, const Tile& tile, Sums& accumulators) {
  combine_columns(
      product, tile, accumulators, [&](int64_t col) { return column_factor(product, tile.group, col); },
      [](float sum, float factor) { return __fmul_rn(sum, factor); });
}

template <typename Sums>
__device__ __forceinline__ void add_bias(const Problem& product, const Tile& tile, Sums& accumulators) {
  if (!product.epilogue.bias) return;
  combine_columns(
      product, tile, accumulators,
      [&](int64_t col) { return product.epilogue.bias.load_float(tile.group, col); },
      [](float sum, float bias) { return __fadd_rn(sum, bias); });
}

// Rows of accumulators, rounded to U.
template <typename U, typename Shape>
struct StagedRows {
  static constexpr int kRows = 128 / sizeof(U);

  U values[kRows][Shape::kCols + kOctet];  // padded against bank conflicts

  static __device__ __forceinline__ StagedRows& in_last_stage() {
    static_assert(sizeof(StagedRows) <= Shape::kStageBytes);
    return *reinterpret_cast<StagedRows*>(tile_memory<Shape>().stages[Shape::kStages - 1]);
  }

  // Takes those of this warp's that are among the rows from `first` on.
  template <typename T>
  __device__ __forceinline__ void fill(const Accumulators<T, Shape>& accumulators, int first) {
    const uint32_t thread = own_thread();
#pragma unroll
    for (int i = 0; i < 2 * accumulators.kDown; i += 4) {
      if (static_cast<uint32_t>(warp_row<Shape>(thread) + 8 * i - first) >= kRows) continue;
#pragma unroll
      for (int part = i; part < i + 4; ++part)
        fill_row(accumulators, thread, part / 2, part % 2,
                 values[accumulators.row(thread, part / 2, part % 2) - first]);
    }
  }

  __device__ __forceinline__ Octet<U> octet(int row, int col) const {
    Octet<U> octet;
#pragma unroll
    for (int v = 0; v < octet.kVectors; ++v)
      octet.vectors[v] = reinterpret_cast<const uint4*>(&values[row][col])[v];
    return octet;
  }

 private:
  template <typename T>
  static __device__ __forceinline__ void fill_row(const Accumulators<T, Shape>& accumulators, uint32_t thread,
                                                  int i, int half, U* row) {
    const auto at = [&](int j, int odd) { return accumulators.values[i][j][2 * half + odd]; };
#pragma unroll
    for (int j = 0; j < accumulators.kAcross; ++j) {
      if constexpr (Accumulators<T, Shape>::kDealt) {
        const int first = j / 4 * 4;
        if (j % 4 >= 2) continue;
        // Without the sum, the compiler would keep the accumulators in this order, and move them for each
        // mma.
        const auto copy = [&](int r) { return at(first + r, j % 2) + 0.0F; };
        *reinterpret_cast<float4*>(row + accumulators.col(thread, first, j % 2)) = {copy(0), copy(1), copy(2),
                                                                                    copy(3)};
      } else if constexpr (std::is_same_v<U, float>) {
        *reinterpret_cast<float2*>(row + accumulators.col(thread, j, 0)) = {at(j, 0), at(j, 1)};
      } else {
        *reinterpret_cast<uint32_t*>(row + accumulators.col(thread, j, 0)) =
            cuda::pack_pair<U>(at(j, 0), at(j, 1));
      }
    }
  }
};

// The threads that share a row of the tile each take an octet of its `width` output columns.
__device__ __forceinline__ int column_in_tile(int width) { return own_thread() * kOctet & (width - 1); }

// Calls finish(row in the tile, whether it exists, octet_at) on those threads, where octet_at(column) is of
// that row's values. Warps stay together.
template <typename U, typename Sums, typename Finish>
__device__ __forceinline__ void for_each_row(const Tile& tile, const Sums& accumulators, int width,
                                             Finish&& finish) {
  const int shift = __ffs(width / kOctet) - 1;
  const int own = own_thread() >> shift;
  using Staged = StagedRows<U, typename Sums::Shape>;
  Staged& staged = Staged::in_last_stage();
#pragma unroll 1
  for (int first = 0; first < tile.rows; first += Staged::kRows) {
    if (first > 0) sync_block();  // the rows before have been read
    staged.fill(accumulators, first);
    sync_block();
    const int rows = min(tile.rows - first, Staged::kRows);
#pragma unroll 1
    for (int done = 0; done < rows; done += kTileThreads >> shift) {
      const int row = done + own;
      finish(first + row, row < rows, [&](int col) { return staged.octet(row, col).floats(); });
    }
  }
}

// Has L2 fetch columns of the tile's rows, if they are contiguous.
template <typename U>
__device__ __forceinline__ void prefetch_rows(const Matrix& matrix, const Tile& tile, int64_t first_col,
                                              int cols) {
  if (matrix.col_stride != 1 || own_thread() / 2 >= tile.rows) return;
  const U* row = matrix.at<U>(tile.first_row + own_thread() / 2, first_col);
  const int count = static_cast<int>(min_of<int64_t>(cols, matrix.cols - first_col));
#pragma unroll 1
  for (int col = own_thread() % 2 * kStepDepth<U>; col < count; col += 2 * kStepDepth<U>)
    ptx::prefetch_l2_if(true, row + col);
}

// `out` has the type U, of 16 bits, and consists of aligned octets. Each warp stages its own results, 16 rows
// at a time, and waits for no other.
template <typename U, typename T, typename Shape>
__device__ __forceinline__ void store_halves(const Matrix& out, const Tile& tile,
                                             const Accumulators<T, Shape>& accumulators) {
  constexpr int kRowLanes = Shape::kWarpCols / kOctet;
  constexpr int kRowStep = kWarpSize / kRowLanes;
  using Staged = U[2][16][Shape::kWarpCols + kOctet];  // padded against bank conflicts
  static_assert(kTileThreads / kWarpSize * sizeof(Staged) <= Shape::kStageBytes);
  const uint32_t thread = own_thread();
  const uint32_t lane = thread % kWarpSize;
  Staged& staged =
      reinterpret_cast<Staged*>(tile_memory<Shape>().stages[Shape::kStages - 1])[thread / kWarpSize];
  const int own_row = lane / kRowLanes;
  const int own_col = lane % kRowLanes * kOctet;
  const int row = warp_row<Shape>(thread) + own_row;
  const int col = tile.first_line + warp_col<Shape>(thread) + own_col;
  const int rows = col < out.cols ? tile.rows - row : 0;
  U* target = static_cast<U*>(out.data) + (tile.first_row + row) * out.row_stride + col;
#pragma unroll
  for (int i = 0; i < accumulators.kDown; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * accumulators.kAcross; ++j) {
      const float* pair = accumulators.values[i][j / 2] + j % 2 * 2;
      *reinterpret_cast<uint32_t*>(&staged[i % 2][j % 2 * 8 + lane / 4][j / 2 * 8 + lane % 4 * 2]) =
          cuda::pack_pair<U>(pair[0], pair[1]);
    }
    __syncwarp();
#pragma unroll
    for (int done = 0; done < 16; done += kRowStep, target += kRowStep * out.row_stride) {
      const uint4 octet = *reinterpret_cast<const uint4*>(&staged[i % 2][done + own_row][own_col]);
      if (16 * i + done < rows) *reinterpret_cast<uint4*>(target) = octet;
    }
  }
}

// `out` may have any float type, of which U is the likely one.
template <typename U, typename T, typename Shape>
__device__ __forceinline__ void store_tile(const Matrix& out, bool accumulate, const Tile& tile,
                                           const Accumulators<T, Shape>& accumulators) {
  if constexpr (sizeof(U) == 2) {
    if (out.dtype == kFloatType<U> && out.rows_aligned() && out.cols % kOctet == 0)
      return store_halves<U>(out, tile, accumulators);
  }
  if (accumulate) prefetch_rows<float>(out, tile, tile.first_line, Shape::kCols);
  const int own = column_in_tile(Shape::kCols);
  const int64_t col = tile.first_line + own;
  const int count = octet_count(col, out.cols);
  for_each_row<float>(tile, accumulators, Shape::kCols, [&](int row_in_tile, bool exists, auto&& octet_at) {
    if (!exists) return;
    const int64_t row = tile.first_row + row_in_tile;
    Floats result = octet_at(own);
    if (accumulate) result = result + load_octet<float>(out, row, col, count).floats();
    store_floats(out, row, col, count, result);
  });
}

template <typename T, typename Shape>
__device__ __forceinline__ void weigh_tile(const Problem& product, const Tile& tile,
                                           const Accumulators<T, Shape>& accumulators, const float* weights) {
  const int own = column_in_tile(Shape::kCols);
  for_each_row<T>(tile, accumulators, Shape::kCols, [&](int row, bool exists, auto&& octet_at) {
    if (exists)
      weigh_octet<T>(product, tile.first_row + row, tile.first_line + own, weights[row], octet_at(own));
  });
}

template <typename T, typename Shape>
__device__ __forceinline__ void activate_tile(const Problem& product, const Tile& tile,
                                              const Accumulators<T, Shape>& accumulators) {
  const Activation& activation = product.epilogue.activation;
  const int width = activation.gated ? Shape::kHalfCols : Shape::kCols;
  const int own = column_in_tile(width);
  const int64_t col =
      (activation.gated && activation.interleaved ? tile.first_line / 2 : tile.first_line) + own;
  const PairedOctets in_tile(activation, own, width);
  for_each_row<T>(tile, accumulators, width, [&](int row, bool exists, auto&& octet_at) {
    if (!exists || col >= product.out.matrix().cols) return;
    Floats h[2] = {octet_at(in_tile.cols[0])};
    if (activation.gated) h[1] = octet_at(in_tile.cols[1]);
    activate_octet<T>(product, tile.first_row + row, col, h);
  });
}

template <typename T, typename Shape>
__device__ __forceinline__ void differentiate_tile(const Problem& product, const Tile& tile,
                                                   const Accumulators<T, Shape>& accumulators,
                                                   const float* weights) {
  static_assert(Shape::kCols % kDotColumns == 0);
  const int own = column_in_tile(Shape::kCols);
  const int64_t col = tile.first_line + own;
  const PairedOctets pairs(product.epilogue.activation, col, product.output_width());
  // A row's pre-activations are loaded while the thread works on its row before.
  constexpr int kRowThreads = Shape::kCols / kOctet;
  Octet<T> next[2];
  const auto load = [&](int row) {
    if (row < tile.rows) pairs.load(product.epilogue.preactivation, tile.first_row + row, next);
  };
  load(own_thread() / kRowThreads);
  for_each_row<T>(tile, accumulators, Shape::kCols, [&](int row, bool exists, auto&& octet_at) {
    const Octet<T> saved[2] = {next[0], next[1]};
    load(row + kTileThreads / kRowThreads);
    const bool works = exists && col < product.output_width();
    float dot = 0.0F;
    if (works)
      dot = differentiate_octet<T>(product, tile.first_row + row, col, weights[row], octet_at(own), saved);
    store_dot(product, tile.first_row + row, col, dot, works, kAllLanes);
  });
}

template <typename T, typename Shape>
__device__ __forceinline__ void prefetch_preactivations(const Problem& product, const Tile& tile) {
  const Activation& activation = product.epilogue.activation;
  const bool interleaved = activation.gated && activation.interleaved;
  const int64_t first = interleaved ? 2 * int64_t{tile.first_line} : tile.first_line;
#pragma unroll 1
  for (int part = 0; part < (activation.gated ? 2 : 1); ++part) {
    prefetch_rows<T>(product.epilogue.preactivation, tile,
                     first + part * (interleaved ? Shape::kCols : product.output_width()), Shape::kCols);
  }
}

// Of an fprop or a dgrad.
template <typename T, typename Shape>
__device__ __forceinline__ void finish_tile(const Problem& product, const Tile& tile,
                                            Accumulators<T, Shape>& accumulators) {
  add_bias(product, tile, accumulators);
  const Finish finish = product.epilogue.finish;
  if (finish == Finish::kActivate) return activate_tile(product, tile, accumulators);
  if (finish == Finish::kStore && !product.weighs_results())
    return store_tile<T>(product.out.matrix(), false, tile, accumulators);
  if (finish == Finish::kActivateGrad) prefetch_preactivations<T, Shape>(product, tile);
  float* weights = tile_memory<Shape>().values[1];
  if (own_thread() < tile.rows) weights[own_thread()] = product.slots.weight(tile.first_row + own_thread());
  if (finish == Finish::kStore) return weigh_tile(product, tile, accumulators, weights);
  differentiate_tile(product, tile, accumulators, weights);
}

// A warp takes a row at a time.
__device__ __forceinline__ void zero_other_rows(const Problem& product) {
  const GroupSummary summary = *product.groups.summary;
  const Matrix& out = product.out.matrix();
  for (int64_t i = warp_in_grid(); i < summary.other_rows(out.rows);
       i += gridDim.x * (kTileThreads / kWarpSize)) {
#pragma unroll 1
    for (int64_t col = lane_index() * kOctet; col < out.cols; col += kWarpSize * kOctet)
      store_floats(out, summary.other_row(i), col, octet_count(col, out.cols), {});
  }
}

}  // namespace turnout::gemm::sm80
