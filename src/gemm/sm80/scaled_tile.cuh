// One tile of a scaled product, on bfloat16 tensor cores, which hold every FP8 value exactly.
//
// A step takes up to a panel's depth, but ends where either operand's scales change. Each thread copies one
// line of each operand, with its scale. A step's terms are summed by themselves, scaled and added to the
// total.
#pragma once

#include <cstdint>

#include "core/narrow_floats.h"
#include "gemm/operands.h"
#include "gemm/sm80/tile.cuh"

namespace turnout::gemm::sm80 {

inline constexpr int kStepDepth = kPanelDepth<BFloat16>;
static_assert(TileTeam::kThreads == kTileSide);

// A step of this thread's line, as loaded. Code is uint8_t for FP8 and uint16_t for bfloat16. Terms and lines
// that do not exist are zero.
template <typename Code>
class LineStep {
 public:
  __device__ __forceinline__ LineStep(const ScaledMatrix& source, Lines lines, int32_t depth, int terms) {
    if (TileTeam::thread() >= lines.count) return;
    const auto line = static_cast<int32_t>(lines.first + TileTeam::thread());
    const Code* code = source.values.at<Code>(line, depth);
    const int64_t stride = source.values.col_stride;
    scale_ = source.scale(line, depth);
    if (terms == kStepDepth && stride == 1 && reinterpret_cast<uintptr_t>(code) % sizeof(uint4) == 0) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 vector = reinterpret_cast<const uint4*>(code)[i / 4];
        words_[i] = vector.x;
        words_[i + 1] = vector.y;
        words_[i + 2] = vector.z;
        words_[i + 3] = vector.w;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kStepDepth; ++i, code += stride) {
      const uint32_t bits = i < terms ? *code : 0;
      words_[i / kPerWord] |= bits << (i % kPerWord * 8 * sizeof(Code));
    }
  }

  __device__ __forceinline__ void store(DType dtype, Panel (&panels)[2], float (&scales)[kTileSide]) const {
    scales[TileTeam::thread()] = scale_;
    Panel& panel = panels[TileTeam::thread() / kPanelLines];
    if (sizeof(Code) == 2 || dtype == DType::kFloat8E4M3) return store_values<E4M3>(panel);
    store_values<E5M2>(panel);
  }

 private:
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(Code);
  static constexpr int kWords = kStepDepth / kPerWord;

  // The terms at `depth` and after it, as bfloat16.
  template <typename Fp8>
  __device__ __forceinline__ uint32_t pair(int depth) const {
    const uint32_t bits = words_[depth / kPerWord] >> (depth % kPerWord * 8);
    if constexpr (sizeof(Code) == 2) return bits;
    return cuda::pack_pair<BFloat16>(decode_fp8<Fp8>(bits & 0xFFU), decode_fp8<Fp8>(bits >> 8 & 0xFFU));
  }

  template <typename Fp8>
  __device__ __forceinline__ void store_values(Panel& panel) const {
#pragma unroll
    for (int depth = 0; depth < kStepDepth; depth += kOctet) {
      panel.chunks[chunk_of<BFloat16, Order::kByLine>(TileTeam::thread() % kPanelLines, depth)] = {
          pair<Fp8>(depth), pair<Fp8>(depth + 2), pair<Fp8>(depth + 4), pair<Fp8>(depth + 6)};
    }
  }

  uint32_t words_[kWords] = {};
  float scale_ = 0.0F;
};

__device__ __forceinline__ void multiply_step(ScaledStage& stage, WarpAccumulators& accumulators) {
  static_assert(kStepDepth == 2 * 16);
  Panel& left = stage.values.left[WarpAccumulators::left_panel()];
  Panel& right = stage.values.right[WarpAccumulators::right_panel()];
  const float* left_scales = stage.left_scales + WarpAccumulators::left_panel() * kPanelLines;
  const float* right_scales = stage.right_scales + WarpAccumulators::right_panel() * kPanelLines;
  uint32_t a[4][2][4];
  float row_scales[4][2];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    load_fragment<BFloat16, Order::kByLine, true>(a[i / 2][i % 2], left, i / 2 * 16, i % 2 * 16);
    row_scales[i / 2][i % 2] = left_scales[WarpAccumulators::row(i / 2, i % 2)];
  }
#pragma unroll
  for (int pair = 0; pair < 8; pair += 2) {
    uint32_t b[2][4];
    load_fragment<BFloat16, Order::kByLine, false>(b[0], right, 8 * pair, 0);
    load_fragment<BFloat16, Order::kByLine, false>(b[1], right, 8 * pair, 16);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float* col_scales = right_scales + WarpAccumulators::col(pair + j);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float part[4] = {};
        ptx::mma_m16n8k16<BFloat16>(part, a[i][0], b[0][2 * j], b[0][2 * j + 1]);
        ptx::mma_m16n8k16<BFloat16>(part, a[i][1], b[1][2 * j], b[1][2 * j + 1]);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          float& sum = accumulators.values[i][pair + j][e];
          sum = fmaf(part[e] * row_scales[i][e / 2], col_scales[e % 2], sum);
        }
      }
    }
  }
}

// Adds the terms from depth `begin` up to `end` to the accumulators. Both operands are [lines, depth].
template <typename Code>
__device__ __forceinline__ void multiply_scaled_tile(const ScaledMatrix& left, Lines rows,
                                                     const ScaledMatrix& right, Lines cols, int32_t begin,
                                                     int32_t end, WarpAccumulators& accumulators) {
  ScaledStage& stage = TileTeam::shared().scaled;
#pragma unroll 1
  for (int32_t depth = begin; depth < end;) {
    const int terms = left.columns_alike(depth, right.columns_alike(depth, min(end - depth, kStepDepth)));
    const LineStep<Code> row(left, rows, depth, terms);
    const LineStep<Code> col(right, cols, depth, terms);
    depth += terms;
    TileTeam::sync();  // the memory is free
    row.store(left.values.dtype, stage.values.left, stage.left_scales);
    col.store(right.values.dtype, stage.values.right, stage.right_scales);
    TileTeam::sync();
    if (WarpAccumulators::left_panel() * kPanelLines < rows.count) multiply_step(stage, accumulators);
  }
}

}  // namespace turnout::gemm::sm80
