// The two warpgroups that multiply in a scaled product. Each owns 64 rows of a tile.
//
// For each K step and each 128 columns, the tensor cores give a partial sum that is scaled and added to the
// total in float32. That also keeps the FP8 tensor cores, which add with fewer bits, to 128 terms. A
// warpgroup cannot multiply while it adds, so the other one fills that time. The totals and the partial sum
// leave no registers for a staged tile: results go to shared memory. They leave from there by
// TMA, or through an epilogue that quantizes them, in pieces between the next tile's steps.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "gemm/sm90/bias.cuh"
#include "gemm/sm90/epilogue_store.cuh"
#include "gemm/sm90/loaders.cuh"
#include "gemm/sm90/scaled_epilogues.cuh"

namespace turnout::gemm::sm90 {

template <typename A, typename B, bool kWgrad, bool kBKMajor, typename TileEpilogue = void>
class ScaledConsumer {
 public:
  static constexpr bool kScaled = true;
  static constexpr bool kIsFp8 = !std::is_same_v<A, BFloat16>;
  static constexpr int kStepDepth = kIsFp8 ? 2 * kTileK : kTileK;

  __device__ __forceinline__ ScaledConsumer(const Params& params, int warp, const StagePipeline& stages)
      : params_(params), warp_(warp), stage_(stages) {}

  __device__ __forceinline__ void run() {
    if constexpr (std::is_void_v<TileEpilogue>) {
      run_storing();
    } else {
      run_quantizing();
    }
  }

 private:
  using Partial = Accumulators<kHalfColumns>;

  __device__ __forceinline__ int warpgroup() const { return warp_ / 4; }
  __device__ __forceinline__ bool has_rows(const Tile& tile) const {
    return tile.height > warpgroup() * kBoxSide;
  }
  __device__ __forceinline__ uint32_t staging() const {
    return ptx::shared_address(scaled_memory().results[warp_]);
  }

  __device__ __forceinline__ void run_storing() {
    for (TileQueue tiles(params_);; tiles.release()) {
      const Tile tile = tiles.wait();
      if (tile.steps == Tile::kNoMore) break;
      if (!has_rows(tile)) {
        stage_.pass(tile.steps);
      } else if (is_wide(params_, tile.n)) {
        multiply_and_store<kWideTileN>(tile);
      } else {
        multiply_and_store<kNarrowTileN>(tile);
      }
    }
    ptx::bulk_wait();
  }

  template <int kColumns>
  __device__ __forceinline__ void multiply_and_store(const Tile& tile) {
    constexpr bool kWide = kColumns == kWideTileN;
    const Strip strip = strip_of(tile, warp_);
    const LaneColumns columns(params_);
    const TileBias<BFloat16> bias(params_, columns, strip, !kWgrad);
    Accumulators<kColumns> accumulators{};
    if (params_.column_scales) {
      add_steps<true, kWide>(accumulators, tile.steps);
    } else {
      add_steps<false, kWide>(accumulators, tile.steps);
    }

    ptx::bulk_wait_for_reads();
    if (!kWgrad) add_bias(accumulators, bias);
    const DType dtype = params_.out.first.dtype;
    if (dtype == DType::kFloat32)
      return store_floats<false, true>(params_, strip, accumulators,
                                       params_.out[strip.group].template at<float>(0));
    if (dtype == DType::kBFloat16) {
      stage_results<BFloat16>(accumulators, staging());
    } else {
      stage_results<Float16>(accumulators, staging());
    }
    store_results<kWgrad, kColumns>(params_, strip, staging());
  }

  // A tile without rows is one without steps, so that a piece's long code is here once. Pieces are spread
  // evenly, and the second warpgroup's lie between the first's.
  __device__ __forceinline__ void run_quantizing() {
    TileEpilogue epilogue(params_);
    for (TileQueue tiles(params_);; tiles.release()) {
      const Tile tile = tiles.wait();
      const int steps = has_rows(tile) ? tile.steps : 0;
      const bool wide = is_wide(params_, tile.n);
      const Strip strip = strip_of(tile, warp_);
      const LaneColumns columns(params_);
      const TileBias<BFloat16> bias(params_, columns, strip, TileEpilogue::kTakesBias && steps > 0);
      epilogue.prepare(strip);
      Accumulators<kWideTileN> accumulators{};
      const int run = steps >> epilogue.pieces.log_count();
#pragma unroll 1
      for (int done = 0, count = warpgroup() * (run / 2);; count = run) {
        const bool is_last = !epilogue.pieces.any_left();
        if (is_last) count = steps - done;
        if (wide) {
          add_steps<false, true>(accumulators, count);
        } else {
          add_steps<false, false>(accumulators, count);
        }
        if (is_last) break;
        done += count;
        epilogue.run_piece(staging());
        __syncwarp();  // or the steps would lose their uniform registers
      }
      if (tile.steps == Tile::kNoMore) return;
      if (steps == 0) {
        stage_.pass(tile.steps);
        continue;
      }
      epilogue.begin(strip, wide);
      if (TileEpilogue::kTakesBias) add_bias(accumulators, bias);
      stage_results<BFloat16>(accumulators, staging());
      __syncwarp();
    }
  }

  template <int kColumns>
  __device__ __forceinline__ void add_bias(Accumulators<kColumns>& accumulators,
                                           const TileBias<BFloat16>& bias) const {
    if (!params_.bias) return;
    bias.stage(staging());
    add_staged_bias(accumulators, staging());
  }

  // Each instruction between two steps delays the tensor cores: a few tests in this loop cost a fifth of its
  // speed.
  template <bool kColumnScales, bool kWide, int kColumns>
  __device__ __forceinline__ void add_steps(Accumulators<kColumns>& accumulators, int count) {
#pragma unroll 1
    for (int step = 0; step < count; ++step, stage_.advance())
      add_step<kColumnScales, kWide ? 2 : 1>(accumulators);
  }

  // The scales are read while the tensor cores run.
  template <bool kColumnScales, int kHalves, int kColumns>
  __device__ __forceinline__ void add_step(Accumulators<kColumns>& accumulators) {
    const StageScales& scales = scaled_memory().scales[stage_.index()];
    const uint32_t row_scales = ptx::shared_address(scales.a) + 4 * (warp_ * kWarpRows + lane_index() / 4);
    stage_.wait_until_full();
    float2 rows;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      Partial partial;
      issue(partial, half);
      __syncwarp();  // or ptxas would wait for these loads between two wgmmas
      if (half == 0) rows = {ptx::ld_shared_f32(row_scales), ptx::ld_shared_f32(row_scales + 4 * 8)};
      const uint32_t columns = ptx::shared_address(scales.b) + 4 * half * (kColumnScales ? kHalfColumns : 2);
      const float first = ptx::ld_shared_f32(columns);
      const float second = kColumnScales ? first : ptx::ld_shared_f32(columns + 4);
      const bool differ = kColumnScales && differ_from(first, columns);
      const float2 boxes[2] = {{rows.x * first, rows.y * first}, {rows.x * second, rows.y * second}};
      cute::warpgroup_wait<0>();
      ptx::pin(partial.values);
      float* total = accumulators.values + half * kHalfColumns / 2;
      if (differ) add(total, partial, rows, columns);
      if (half == kHalves - 1) release_stage();
      if (!differ) add(total, partial, boxes);
    }
  }

  // Whether any of 128 columns has another scale. If none has, adding takes half the instructions.
  __device__ __forceinline__ static bool differ_from(float scale, uint32_t column_scales) {
    const uint4 own = ptx::ld_shared_v4(column_scales + 16 * lane_index());
    const uint32_t bits = __float_as_uint(scale);
    return __any_sync(kAllLanes, ((own.x ^ bits) | (own.y ^ bits) | (own.z ^ bits) | (own.w ^ bits)) != 0);
  }

  __device__ __forceinline__ void release_stage() const {
    __syncwarp();  // all lanes have their scales
    stage_.release(stage_.index());
  }

  // A K step is four instructions of 32 bytes along each row, or of 16 rows. Descriptors count in 16 bytes.
  __device__ __forceinline__ void issue(Partial& partial, int half) const {
    constexpr int kAdvanceB = (kBKMajor ? 32 : 16 * 128) / 16;
    const uint64_t a = ptx::matrix_descriptor(stage_.box(warpgroup()), kBoxBytes);
    const uint64_t b =
        ptx::matrix_descriptor(stage_.box(kBoxesOfA + half * kHalfColumns / kBoxSide), kBoxBytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if constexpr (kIsFp8) {
        ptx::wgmma_fp8<A, B>(partial.values, a + 2 * k, b + k * kAdvanceB, k > 0);
      } else {
        ptx::wgmma<A, true, kBKMajor>(partial.values, a + 2 * k, b + k * kAdvanceB, k > 0);
      }
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ static void add(float* total, const Partial& partial, const float2 (&boxes)[2]) {
#pragma unroll
    for (int i = 0; i < kHalfColumns / 2; ++i) {
      const float2 rows = boxes[i / (kBoxSide / 2)];
      total[i] = fmaf(partial.values[i], i % 4 < 2 ? rows.x : rows.y, total[i]);
      cute::warpgroup_fence_operand(total[i]);
    }
  }

  __device__ __forceinline__ static void add(float* total, const Partial& partial, float2 rows,
                                             uint32_t column_scales) {
#pragma unroll
    for (int j = 0; j < kHalfColumns / 16; ++j) {
      float columns[4];
      cuda::unpack_vector<float>(ptx::ld_shared_v4(column_scales + (4 * j + lane_index() % 4) * 16), columns);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scale = (i % 4 < 2 ? rows.x : rows.y) * columns[i / 4 * 2 + i % 2];
        total[8 * j + i] = fmaf(partial.values[8 * j + i], scale, total[8 * j + i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kHalfColumns / 2; ++i) cute::warpgroup_fence_operand(total[i]);
  }

  const Params& params_;
  const int warp_;
  StagePipeline stage_;
};

}  // namespace turnout::gemm::sm90
