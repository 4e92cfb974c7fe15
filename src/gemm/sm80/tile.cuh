// One 128 x 128 tile of a product, computed by a team of four warps.
//
// Each operand is two panels, and each warp multiplies one panel of the left operand by one of the right: on
// tensor cores for 16-bit types and TF32, and otherwise with float32 multiplications. The accumulators then
// pass through shared memory, 64 rows at a time, so that an epilogue sees runs of a row.
#pragma once

#include <cstdint>

#include "cuda/ptx/mma.cuh"
#include "gemm/sm80/panels.cuh"
#include "gemm/sm80/team.cuh"

namespace turnout::gemm::sm80 {

inline constexpr int kTileSide = 2 * kPanelLines;
inline constexpr int kStages = 3;

struct Stage {
  Panel left[2];
  Panel right[2];
};

struct ScaledStage {
  Stage values;
  float left_scales[kTileSide];
  float right_scales[kTileSide];
};

union TileMemory {
  Stage stages[kStages];
  ScaledStage scaled;
  float accumulators[kPanelLines][kTileSide + 8];  // padded against bank conflicts
};
static_assert(kTeams * sizeof(TileMemory) <= 99 << 10, "sm_86 and sm_89 give a block 99 KiB");

using TileTeam = Team<kCopyThreads, TileMemory>;

// A warp's 64 x 64 accumulators, as 4 x 8 results of ptx::mma_m16n8k16.
struct WarpAccumulators {
  float values[4][8][4] = {};

  static __device__ int left_panel() { return TileTeam::warp() / 2; }
  static __device__ int right_panel() { return TileTeam::warp() % 2; }
  // Of values[i][j][2 * half], which values[i][j][2 * half + 1] is next to.
  static __device__ int row(int i, int half) { return 16 * i + 8 * half + TileTeam::lane() / 4; }
  static __device__ int col(int j) { return 8 * j + TileTeam::lane() % 4 * 2; }

  // Multiplies by factor_of(column among the warp's).
  template <typename FactorOf>
  __device__ __forceinline__ void scale_columns(FactorOf&& factor_of) {
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const float factor = factor_of(col(j / 2) + j % 2);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i / 2][j / 2][i % 2 * 2 + j % 2] *= factor;
    }
  }
};

// 16 lines by 16 of depth, as four 8 x 8 matrices. The left operand needs them with the lines changing first.
template <typename T, Order kOrder, bool kIsLeft>
__device__ __forceinline__ void load_fragment(uint32_t (&fragment)[4], Panel& panel, int line, int depth) {
  const int matrix = TileTeam::lane() / 8;
  unsigned own_line = 8 * (kIsLeft ? matrix % 2 : matrix / 2);
  unsigned own_depth = 8 * (kIsLeft ? matrix / 2 : matrix % 2);
  (kOrder == Order::kByLine ? own_line : own_depth) += TileTeam::lane() % 8;
  // This is chunk_of(line + own_line, depth + own_depth), in a form where fragments share address registers.
  const unsigned origin = chunk_of<T, kOrder>(line, depth);
  const unsigned own = chunk_of<T, kOrder>(own_line, own_depth) ^ (origin % 8);
  ptx::ldmatrix_x4<kOrder == Order::kByDepth>(
      fragment, ptx::shared_address(&panel.chunks[own]) + origin / 8 * 8 * sizeof(uint4));
}

template <typename T, Order kLeft, Order kRight>
__device__ __forceinline__ void multiply_halves(Panel& left, Panel& right, WarpAccumulators& accumulators) {
#pragma unroll
  for (int depth = 0; depth < kPanelDepth<T>; depth += 16) {
    uint32_t a[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) load_fragment<T, kLeft, true>(a[i], left, 16 * i, depth);
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      uint32_t b[4];
      load_fragment<T, kRight, false>(b, right, 8 * j, depth);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::mma_m16n8k16<T>(accumulators.values[i][j], a[i], b[0], b[1]);
        ptx::mma_m16n8k16<T>(accumulators.values[i][j + 1], a[i], b[2], b[3]);
      }
    }
  }
}

// Four depths of line `own + offset`. The offset, a constant, leaves the permutation of chunks as it is for
// `own`.
template <Order kOrder>
__device__ __forceinline__ float4 load_four_depths(Panel& panel, int own, int offset, int depth) {
  if constexpr (kOrder == Order::kByLine)
    return reinterpret_cast<const float4*>(
        &panel.chunks[chunk_of<float, kOrder>(own, depth)])[offset * kLineChunks];
  // `own` is below 8, and `depth` a multiple of 4.
  const float* first = reinterpret_cast<const float*>(panel.chunks) + depth * kPanelLines + own;
  const auto at = [&](int i) { return first[i * kPanelLines + (offset ^ 8 * i)]; };
  return {at(0), at(1), at(2), at(3)};
}

// 16 lines by 8 of depth in TF32, as load_fragment has them.
template <Order kOrder, bool kIsLeft>
__device__ __forceinline__ void load_tf32(uint32_t (&fragment)[4], Panel& panel, int line, int depth) {
  const auto line_of = [&](int matrix) { return line + 8 * (kIsLeft ? matrix % 2 : matrix / 2); };
  const auto depth_of = [&](int matrix) { return depth + 4 * (kIsLeft ? matrix / 2 : matrix % 2); };
  const int lane = TileTeam::lane();
  if constexpr (kOrder == Order::kByLine) {
    ptx::ldmatrix_x4<false>(
        fragment,
        ptx::shared_address(
            &panel.chunks[chunk_of<float, kOrder>(line_of(lane / 8) + lane % 8, depth_of(lane / 8))]));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4& chunk =
          panel.chunks[chunk_of<float, kOrder>(line_of(i) + lane / 4, depth_of(i) + lane % 4)];
      fragment[i] = reinterpret_cast<const uint32_t*>(&chunk)[lane / 4 % 4];
    }
  }
#pragma unroll
  for (uint32_t& bits : fragment) bits = ptx::cvt_tf32(bits);
}

template <Order kLeft, Order kRight>
__device__ __forceinline__ void multiply_tf32(Panel& left, Panel& right, WarpAccumulators& accumulators) {
#pragma unroll 1
  for (int depth = 0; depth < kPanelDepth<float>; depth += 8) {
    uint32_t a[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) load_tf32<kLeft, true>(a[i], left, 16 * i, depth);
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      uint32_t b[4];
      load_tf32<kRight, false>(b, right, 8 * j, depth);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::mma_m16n8k8(accumulators.values[i][j], a[i], b[0], b[1]);
        ptx::mma_m16n8k8(accumulators.values[i][j + 1], a[i], b[2], b[3]);
      }
    }
  }
}

template <Order kLeft, Order kRight>
__device__ __forceinline__ void multiply_floats(Panel& left, Panel& right, WarpAccumulators& accumulators) {
#pragma unroll 1
  for (int depth = 0; depth < kPanelDepth<float>; depth += 4) {
    float4 a[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      a[i] = load_four_depths<kLeft>(left, WarpAccumulators::row(0, 0), 8 * i, depth);
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const float4 b = load_four_depths<kRight>(right, WarpAccumulators::col(0), j / 2 * 8 + j % 2, depth);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = accumulators.values[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = fmaf(a[i].w, b.w, fmaf(a[i].z, b.z, fmaf(a[i].y, b.y, fmaf(a[i].x, b.x, sum))));
      }
    }
  }
}

// Adds the product of two operands of `depth` to the accumulators of the tile's first `rows`.
template <typename T, typename Left, typename Right>
__device__ __forceinline__ void multiply_tile(Left (&left)[2], Right (&right)[2], int depth, int rows,
                                              bool tf32, WarpAccumulators& accumulators) {
  const int steps = ceil_div(depth, kPanelDepth<T>);
  const bool has_rows = WarpAccumulators::left_panel() * kPanelLines < rows;
  int stage = 0;
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    // After this the step's panels have arrived, and nobody still reads those of the step before.
    ptx::cp_async_wait_group<kStages - 2>();
    TileTeam::sync();
    if (step + kStages - 1 < steps) {
      Stage& free = TileTeam::shared().stages[stage];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        left[i].copy_next(free.left[i]);
        right[i].copy_next(free.right[i]);
      }
    }
    ptx::cp_async_commit_group();
    stage = stage + 1 == kStages ? 0 : stage + 1;
    if (step < 0 || !has_rows) continue;
    Panel& a = TileTeam::shared().stages[stage].left[WarpAccumulators::left_panel()];
    Panel& b = TileTeam::shared().stages[stage].right[WarpAccumulators::right_panel()];
    if constexpr (!std::is_same_v<T, float>) {
      multiply_halves<T, Left::kOrder, Right::kOrder>(a, b, accumulators);
    } else if (tf32) {
      multiply_tf32<Left::kOrder, Right::kOrder>(a, b, accumulators);
    } else {
      multiply_floats<Left::kOrder, Right::kOrder>(a, b, accumulators);
    }
  }
}

__device__ __forceinline__ void stage_accumulators(const WarpAccumulators& accumulators) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float* row = TileTeam::shared().accumulators[WarpAccumulators::row(i / 2, i % 2)] +
                 WarpAccumulators::right_panel() * kPanelLines;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float* pair = accumulators.values[i / 2][j] + i % 2 * 2;
      *reinterpret_cast<float2*>(row + WarpAccumulators::col(j)) = {pair[0], pair[1]};
    }
  }
}

// One row of a tile's accumulators.
struct AccumulatorRow {
  const float* accumulators;

  __device__ __forceinline__ Floats octet(int col) const {
    const auto* vectors = reinterpret_cast<const uint4*>(accumulators + col);
    return Octet<float>{{vectors[0], vectors[1]}}.floats();
  }
};

// The threads that share a row of the tile each take an octet of its `width` output columns.
__device__ __forceinline__ int column_in_tile(int width) { return TileTeam::thread() * kOctet % width; }

// Calls finish(row of the tile, its AccumulatorRow) for the first `rows`, on the threads that share that row.
template <typename Finish>
__device__ __forceinline__ void finish_tile(const WarpAccumulators& accumulators, int rows, int width,
                                            Finish&& finish) {
#pragma unroll 1
  for (int panel = 0; panel < 2 && panel * kPanelLines < rows; ++panel) {
    TileTeam::sync();  // the memory is free
    if (WarpAccumulators::left_panel() == panel) stage_accumulators(accumulators);
    TileTeam::sync();
    const int count = min(rows - panel * kPanelLines, kPanelLines);
#pragma unroll 1
    for (int row = TileTeam::thread() * kOctet / width; row < count;
         row += TileTeam::kThreads * kOctet / width) {
      finish(panel * kPanelLines + row, AccumulatorRow{TileTeam::shared().accumulators[row]});
    }
  }
}

}  // namespace turnout::gemm::sm80
