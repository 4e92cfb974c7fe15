// What a warp does with a step in shared memory: its part of the tile, on tensor cores.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/warp.h"
#include "gemm/sm80/slabs.cuh"

namespace turnout::gemm::sm80 {

// The first row and column of a warp in its tile. Warp w runs on scheduler w % 4, so those that still have
// work in half a tile, cut either way, each have a scheduler to themselves.
template <typename Shape>
__device__ __forceinline__ uint32_t warp_row(uint32_t thread) {
  return thread / kWarpSize / 4 * Shape::kWarpRows;
}
template <typename Shape>
__device__ __forceinline__ uint32_t warp_col(uint32_t thread) {
  const uint32_t warp = thread / kWarpSize;
  return (warp + warp / 4 * 2) % 4 * Shape::kWarpCols;
}

// A warp's accumulators, as results of ptx::mma_m16n8k16, for operands of type T.
template <typename T, typename TileShape>
struct Accumulators {
  using Shape = TileShape;
  static constexpr int kDown = Shape::kWarpRows / 16;
  static constexpr int kAcross = Shape::kWarpCols / 8;
  // Float32 lines are dealt out (OwnChunk), which gives a lane four rows and eight columns of every 32.
  static constexpr bool kDealt = std::is_same_v<T, float>;

  float values[kDown][kAcross][4];

  // In the tile, of values[i][j][2 * half + odd].
  static __device__ __forceinline__ int row(uint32_t thread, int i, int half) {
    const int g = thread % kWarpSize / 4;
    return warp_row<Shape>(thread) + (kDealt ? i / 2 * 32 + 4 * g + i % 2 * 2 + half : 16 * i + 8 * half + g);
  }
  static __device__ __forceinline__ int col(uint32_t thread, int j, int odd) {
    const int q = thread % 4;
    return warp_col<Shape>(thread) + (kDealt ? j / 4 * 32 + 8 * q + 4 * odd + j % 4 : 8 * j + 2 * q + odd);
  }
};

// A warp's operands for one phase, each for 16 lines.
template <typename Shape>
struct Fragments {
  uint32_t left[Shape::kWarpRows / 16][4];
  uint32_t right[Shape::kWarpCols / 16][4];
};

// For the 16 lines from `first_line + 16 * index` on, as four 8 x 8 matrices of 16 bits. The left operand
// needs them with the lines changing first.
template <typename T, Order kOrder, bool kIsLeft>
__device__ __forceinline__ void load_matrices(uint32_t (&fragment)[4], uint32_t operand, uint32_t first_line,
                                              int index, int phase, uint32_t lane) {
  constexpr uint32_t kAlong = 2 * kChunkBytes;
  constexpr uint32_t kAcross = 16 * kStepBytes;
  const int matrix = lane / 8;
  const int line_eighth = kIsLeft ? matrix % 2 : matrix / 2;
  const int depth_eighth = kIsLeft ? matrix / 2 : matrix % 2;
  if constexpr (kOrder == Order::kByLine) {
    const uint32_t own = chunk_offset<T>(kOrder, first_line + 8 * line_eighth + lane % 8, depth_eighth);
    ptx::ldmatrix_x4<false>(fragment, operand + (own ^ phase * kAlong) + index * kAcross);
  } else {
    const uint32_t own =
        first_line / 64 * 2 * kSlabBytes +
        chunk_offset<T>(kOrder, 8 * depth_eighth + lane % 8, first_line % 64 / 8 + line_eighth);
    ptx::ldmatrix_x4<true>(fragment, operand + (own ^ index * kAlong) + phase * kAcross);
  }
}

// Fragments 2 * slab and 2 * slab + 1, for 32 lines.
template <typename T, Order kOrder, bool kIsLeft, int kCount>
__device__ __forceinline__ void load_pair(uint32_t (&fragments)[kCount][4], int slab, uint32_t operand,
                                          uint32_t first_line, int phase, uint32_t lane) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if constexpr (std::is_same_v<T, float> && kOrder == Order::kByDepth) {
      // ldmatrix cannot transpose 32 bits. A chunk has this lane's line of four matrices.
      const uint32_t own = first_line * kStepBytes + chunk_offset<T>(kOrder, lane % 4, lane / 4);
      const uint4 chunk =
          ptx::ld_shared_v4(operand + own + slab * kSlabBytes + (8 * phase + 4 * i) * kStepBytes);
      const uint32_t lines[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (int r = 0; r < 4; ++r)
        fragments[2 * slab + r / 2][kIsLeft ? r % 2 + 2 * i : r % 2 * 2 + i] = lines[r];
    } else {
      load_matrices<T, kOrder, kIsLeft>(fragments[2 * slab + i], operand, first_line, 2 * slab + i, phase,
                                        lane);
    }
  }
}

template <typename T, Order kOrder, typename Shape>
__device__ __forceinline__ void load_left(Fragments<Shape>& fragments, uint32_t stage, int phase,
                                          uint32_t thread) {
#pragma unroll
  for (int slab = 0; slab < Shape::kWarpRows / kSlabRuns; ++slab)
    load_pair<T, kOrder, true>(fragments.left, slab, stage, warp_row<Shape>(thread), phase,
                               thread % kWarpSize);
}

template <typename T, Order kOrder, typename Shape>
__device__ __forceinline__ void load_right(Fragments<Shape>& fragments, int slab, uint32_t stage, int phase,
                                           uint32_t thread) {
  load_pair<T, kOrder, false>(fragments.right, slab, stage + Shape::kRows * kStepBytes,
                              warp_col<Shape>(thread), phase, thread % kWarpSize);
}

template <typename T, Order kLeft, Order kRight, typename Shape>
__device__ __forceinline__ void load_fragments(Fragments<Shape>& fragments, uint32_t stage, int phase,
                                               uint32_t thread) {
  load_left<T, kLeft>(fragments, stage, phase, thread);
#pragma unroll
  for (int slab = 0; slab < Shape::kWarpCols / kSlabRuns; ++slab)
    load_right<T, kRight>(fragments, slab, stage, phase, thread);
}

// Calls mma(accumulators, left, right's two registers) for each of a warp's, and passed(slab) after the last
// for each 32 columns. It goes back and forth, so that one operand is always the same as before.
template <typename Shape, int kDown, int kAcross, typename Mma, typename Passed>
__device__ __forceinline__ void for_each_mma(const Fragments<Shape>& fragments,
                                             float (&accumulators)[kDown][kAcross][4], Mma&& mma,
                                             Passed&& passed) {
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
    const uint32_t* right = fragments.right[j / 2] + j % 2 * 2;
#pragma unroll
    for (int count = 0; count < kDown; ++count) {
      const int i = j % 2 == 0 ? count : kDown - 1 - count;
      mma(accumulators[i][j], fragments.left[i], right[0], right[1]);
    }
    if (j % 4 == 3) passed(j / 4);
  }
}

// Calls change(register) on each.
template <int kCount, typename Change>
__device__ __forceinline__ void for_each_register(uint32_t (&fragments)[kCount][4], Change&& change) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) change(fragments[i / 4][i % 4]);
}

// Of 16-bit types, and of float32 as TF32.
template <typename T, typename Shape, typename Sums, typename Passed>
__device__ __forceinline__ void multiply_fragments(Fragments<Shape> fragments, Sums& accumulators,
                                                   Passed&& passed) {
  if constexpr (std::is_same_v<T, float>) {
    const auto round = [](uint32_t& bits) { bits = ptx::cvt_tf32(bits); };
    for_each_register(fragments.left, round);
    for_each_register(fragments.right, round);
    for_each_mma(fragments, accumulators, [](auto&&... operands) { ptx::mma_m16n8k8(operands...); }, passed);
  } else {
    for_each_mma(
        fragments, accumulators, [](auto&&... operands) { ptx::mma_m16n8k16<T>(operands...); }, passed);
  }
}

template <typename T, typename Shape, typename Sums>
__device__ __forceinline__ void multiply_fragments(const Fragments<Shape>& fragments, Sums& accumulators) {
  multiply_fragments<T>(fragments, accumulators, [](int /*slab*/) {});
}

// Multiplies the fragments, and replaces them with those of `phase`. Only the left ones need a second set of
// registers.
template <typename T, Order kLeft, Order kRight, typename Shape, typename Sums, typename Meanwhile>
__device__ __forceinline__ void multiply_and_load(Fragments<Shape>& fragments, Sums& accumulators,
                                                  uint32_t stage, int phase, uint32_t thread,
                                                  Meanwhile&& meanwhile) {
  const Fragments<Shape> current = fragments;
  load_left<T, kLeft>(fragments, stage, phase, thread);
  meanwhile();
  multiply_fragments<T>(current, accumulators,
                        [&](int slab) { load_right<T, kRight>(fragments, slab, stage, phase, thread); });
}

// Lines 4 * own to 4 * own + 3 of a slab of float32, at depths 4 * quad to 4 * quad + 3.
template <Order kOrder>
__device__ __forceinline__ void load_square(float (&square)[4][4], uint32_t slab, int own, int quad) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t offset = kOrder == Order::kByLine
                                ? chunk_offset<float>(kOrder, own, quad) + 8 * i * kStepBytes
                                : chunk_offset<float>(kOrder, i, own) + 4 * quad * kStepBytes;
    float chunk[4];
    cuda::unpack_vector<float>(ptx::ld_shared_v4(slab + offset), chunk);
#pragma unroll
    for (int j = 0; j < 4; ++j) (kOrder == Order::kByLine ? square[i][j] : square[j][i]) = chunk[j];
  }
}

// The first `depth` of a step in true float32.
template <Order kLeft, Order kRight, typename Shape>
__device__ __forceinline__ void multiply_floats(uint32_t stage, int depth,
                                                Accumulators<float, Shape>& accumulators) {
  constexpr int kLeftSlabs = Shape::kWarpRows / kSlabRuns;
  const uint32_t thread = own_thread();
  const uint32_t lane = thread % kWarpSize;
  const uint32_t left = stage + warp_row<Shape>(thread) * kStepBytes;
  const uint32_t right = stage + (Shape::kRows + warp_col<Shape>(thread)) * kStepBytes;
#pragma unroll 1
  for (int quad = 0; 4 * quad < depth; ++quad) {
    float a[kLeftSlabs][4][4];
#pragma unroll
    for (int slab = 0; slab < kLeftSlabs; ++slab)
      load_square<kLeft>(a[slab], left + slab * kSlabBytes, lane / 4, quad);
#pragma unroll
    for (int part = 0; part < Shape::kWarpCols / 16; ++part) {
      float b[4][4];
      load_square<kRight>(b, right + part / 2 * kSlabBytes, lane % 4 * 2 + part % 2, quad);
#pragma unroll
      for (int d = 0; d < 4; ++d) {
#pragma unroll
        for (int k = 0; k < 4 * kLeftSlabs * 4; ++k) {
          const int col = k / (4 * kLeftSlabs);
          const int row = k % (4 * kLeftSlabs);
          float& sum = accumulators.values[row / 2][part / 2 * 4 + col][row % 2 * 2 + part % 2];
          sum = fmaf(a[row / 4][row % 4][d], b[col][d], sum);
        }
      }
    }
  }
}

}  // namespace turnout::gemm::sm80
