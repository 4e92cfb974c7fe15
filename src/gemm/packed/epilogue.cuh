// Finishes a tile of the packed kernel from its sums. products.h has the formulas.
#pragma once

#include "gemm/packed/codec.cuh"
#include "gemm/packed/tile.cuh"

namespace turnout::gemm::packed {

using TileSums = float[kMaxTileRows][kSlots + 4];  // padded against bank conflicts

// What turns a slot's sum into its column of p.
struct Column {
  Line line;
  float factor;
  float bias;
};

template <typename Format>
__device__ __forceinline__ Column column_of(const Params& params, const Tile& tile, int slot) {
  const Line line = line_of(params, tile, slot);
  const Matrix& bias = params.product.bias;
  float factor = Format::kShortfall;
  if constexpr (Format::kFamily == Family::kNvFp4) {
    const quant::Part part{.index = tile.group, .rows = line.weight->rows};
    factor *= quant::float_scale(*line.weight, part, false, line.index, 0);
  }
  return {line, factor, bias ? bias.load_float(tile.group, line.column) : 0.0F};
}

// A thread takes a slot of each half, in every other row.
template <typename Format>
__device__ __forceinline__ void run_epilogue(const Params& params, const Tile& tile, const TileSums& sums) {
  const RowProduct& product = params.product;
  const int slot = threadIdx.x % kHalfSlots;
  const Column columns[2] = {column_of<Format>(params, tile, slot),
                             column_of<Format>(params, tile, slot + kHalfSlots)};
#pragma unroll 1
  for (int local = threadIdx.x / kHalfSlots; local < tile.rows; local += kThreads / kHalfSlots) {
    const int row = tile.first_row + local;
    float p[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto& [line, factor, bias] = columns[half];
      p[half] = fmaf(sums[local][slot + half * kHalfSlots], factor, bias);
      if (!line.exists) continue;
      if (product.epilogue == Epilogue::kStore) {
        product.out.store_float(row, line.column, p[half]);
        continue;
      }
      const BFloat16 rounded = from_float<BFloat16>(p[half]);
      p[half] = to_float(rounded);
      if (product.preactivation) *product.preactivation.at<BFloat16>(row, line.column) = rounded;
    }
    if (product.epilogue == Epilogue::kStore) continue;
    const bool gated = product.activation.gated;
#pragma unroll 1
    for (int half = 0; half < (gated ? 1 : 2); ++half, p[0] = p[1]) {
      const int column = tile.col * (gated ? kHalfSlots : kSlots) + slot + half * kHalfSlots;
      if (column >= product.out.cols) break;
      dispatch_curve(product.activation.curve, [&]<Curve kCurve>() {
        *product.out.at<BFloat16>(row, column) =
            from_float<BFloat16>(activate<kCurve>(product.activation, p[0], p[1]).value);
      });
    }
  }
}

__device__ __forceinline__ void zero_other_rows(const Matrix& out, const GroupSummary& summary) {
  const int covered = summary.end - summary.begin;
  for (int64_t i = blockIdx.x; i < out.rows - covered; i += gridDim.x) {
#pragma unroll 1
    for (int64_t col = threadIdx.x; col < out.cols; col += kThreads)
      out.store_float(i < summary.begin ? i : i + covered, col, 0);
  }
}

}  // namespace turnout::gemm::packed
