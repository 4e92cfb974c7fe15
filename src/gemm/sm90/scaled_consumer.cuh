// The two warpgroups that multiply in a scaled product (scaled_steps.cuh), and what they do between tiles.
//
// The totals and the partial sum leave no registers for a staged tile: results go to shared memory. They
// leave from there by TMA, half a tile at a time, or through an epilogue that quantizes them, in pieces
// between the next tile's steps.
#pragma once

#include "gemm/sm90/bias.cuh"
#include "gemm/sm90/epilogue_store.cuh"
#include "gemm/sm90/scaled_epilogues.cuh"
#include "gemm/sm90/scaled_steps.cuh"

namespace turnout::gemm::sm90 {

template <typename A, typename B, bool kWgrad, bool kBKMajor, typename TileEpilogue = void>
class ScaledConsumer {
 public:
  using Steps = ScaledSteps<A, B, kBKMajor>;
  static constexpr bool kScaled = true;

  // For the two warps that serve it.
  __device__ __forceinline__ static void load_scales(const Params& params, bool of_a) {
    sm90::load_scales<kWgrad, Steps::kIsFp8 ? 2 * kTileK : kTileK>(params, of_a);
  }

  __device__ __forceinline__ ScaledConsumer(const Params& params, int warp, const StagePipeline& /*stages*/)
      : params_(params), warp_(warp), steps_(params, warp) {}

  __device__ __forceinline__ void run() {
    if constexpr (kStores) {
      run_storing();
    } else {
      run_quantizing();
    }
  }

 private:
  static constexpr bool kStores = std::is_void_v<TileEpilogue>;

  __device__ __forceinline__ int warpgroup() const { return warp_ / 4; }
  __device__ __forceinline__ bool has_rows(const Tile& tile) const {
    return tile.height > warpgroup() * kBoxSide;
  }
  __device__ __forceinline__ uint32_t staging() const {
    return steps_.address(kStores ? kHalfResultsAt + warp_ * kHalfResultBytes
                                  : kWholeResultsAt + warp_ * 2 * kHalfResultBytes);
  }

  __device__ __forceinline__ void run_storing() {
    for (TileQueue tiles(params_);; tiles.release()) {
      const Tile tile = run_usual_tiles(tiles);
      if (tile.steps == Tile::kNoMore) break;
      if (has_rows(tile)) {
        multiply_and_store(tile);
      } else {
        steps_.pass(tile.steps);
      }
    }
    ptx::bulk_wait();
  }

  // These are stored while the tensor cores run: the first half during the tile's last step, and the second
  // during the next tile's first. Returns the first tile of another kind.
  __device__ __forceinline__ Tile run_usual_tiles(TileQueue& tiles) {
    const bool is_plain = params_.out.first.dtype == DType::kBFloat16 && (kWgrad || !params_.bias);
    const auto is_usual = [&](const Tile& tile) {
      return is_plain && has_rows(tile) && is_wide(params_, tile.n);
    };
    Tile tile = tiles.wait();
    if (!is_usual(tile)) return tile;
    HalfTile totals[2]{};
    Strip waiting{};
    do {
      const Strip strip = strip_of(tile, warp_);
      steps_.template add<true>(totals, tile.steps, [&](int step) {
        if (step == 0) store_half<BFloat16>(totals[1], waiting, 1);
        if (step == tile.steps - 1) store_half<BFloat16>(totals[0], strip, 0);
      });
      waiting = strip;
      tiles.release();
      tile = tiles.wait();
    } while (is_usual(tile));
    store_half<BFloat16>(totals[1], waiting, 1);
    return tile;
  }

  __device__ __forceinline__ void multiply_and_store(const Tile& tile) {
    const Strip strip = strip_of(tile, warp_);
    const bool wide = is_wide(params_, tile.n);
    const LaneColumns columns(params_);
    const TileBias<BFloat16> bias(params_, columns, strip, !kWgrad);
    HalfTile totals[2]{};
    const auto nothing = [](int /*step*/) {};
    wide ? steps_.template add<true>(totals, tile.steps, nothing)
         : steps_.template add<false>(totals, tile.steps, nothing);
    if (!kWgrad && params_.bias) {
      ptx::bulk_wait_for_reads();
      add_bias(totals, bias);
    }
    const DType dtype = params_.out.first.dtype;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half > 0 && !wide) break;
      if (dtype == DType::kFloat32) {
        store_floats<false, true>(params_, half_of(strip, half), totals[half],
                                  params_.out[strip.group].template at<float>(0));
      } else if (dtype == DType::kBFloat16) {
        store_half<BFloat16>(totals[half], strip, half);
      } else {
        store_half<Float16>(totals[half], strip, half);
      }
    }
  }

  __device__ __forceinline__ static Strip half_of(Strip strip, int half) {
    strip.column += half * kHalfColumns;
    return strip;
  }

  // It leaves zeros.
  template <typename T>
  __device__ __forceinline__ void store_half(HalfTile& total, const Strip& strip, int half) const {
    ptx::bulk_wait_for_reads();
    stage_results<T>(total, staging());
    store_results<kWgrad>(params_, half_of(strip, half), staging());
    __syncwarp();
    total = {};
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
      HalfTile totals[2]{};
      const int run = steps >> epilogue.pieces.log_count();
#pragma unroll 1
      for (int done = 0, count = warpgroup() * (run / 2);; count = run) {
        const bool is_last = !epilogue.pieces.any_left();
        if (is_last) count = steps - done;
        wide ? steps_.template add_by_boxes<true>(totals, count)
             : steps_.template add_by_boxes<false>(totals, count);
        if (is_last) break;
        done += count;
        epilogue.run_piece(staging());
        __syncwarp();  // or the steps would lose their uniform registers
      }
      if (tile.steps == Tile::kNoMore) return;
      if (steps == 0) {
        steps_.pass(tile.steps);
        continue;
      }
      epilogue.begin(strip, wide);
      if (TileEpilogue::kTakesBias && params_.bias) add_bias(totals, bias);
      stage_results<BFloat16>(totals[0], staging());
      stage_results<BFloat16>(totals[1], staging() + kHalfResultBytes);
      __syncwarp();
    }
  }

  __device__ __forceinline__ void add_bias(HalfTile (&totals)[2], const TileBias<BFloat16>& bias) const {
    bias.stage(staging());
    add_staged_bias(totals[0], staging());
    add_staged_bias(totals[1], staging() + 4 * kHalfColumns);
  }

  const Params& params_;
  const int warp_;
  Steps steps_;
};

}  // namespace turnout::gemm::sm90
