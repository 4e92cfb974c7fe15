// The two warpgroups that multiply. Each owns 64 rows of a tile.
//
// A warp has nothing to do while its wgmmas run, so that is when it runs the previous tile's epilogue: the
// finished accumulators are staged, and worked off in pieces between the K steps of the next tile. An
// epilogue has
//   prepare(strip)                       during the tile's last step, when the previous tile is done with;
//   finish_at_once(strip, accumulators)  which returns true if the tile needs no staging;
//   run_piece(strip, half, piece)        kPiecesPerHalf times for each 128 columns.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "gemm/sm90/bias.cuh"
#include "gemm/sm90/staging.cuh"

namespace turnout::gemm::sm90 {

template <typename T, bool kWgrad, bool kBKMajor, typename TileEpilogue>
class Consumer {
 public:
  static constexpr bool kScaled = false;

  __device__ __forceinline__ Consumer(const Params& params, int warp, const StagePipeline& stages)
      : params_(params), warp_(warp), columns_(params), stage_(stages), staging_(warp), epilogue_{params} {}

  __device__ __forceinline__ void run() {
    for (TileQueue tiles(params_);; tiles.release()) {
      const Tile tile = tiles.wait();
      if (!has_rows(tile)) {
        run_remaining_pieces();
        if (tile.steps == Tile::kNoMore) return;
        pass(tile);
      } else if (is_wide(params_, tile.n)) {
        multiply<kWideTileN>(tile);
      } else {
        multiply<kNarrowTileN>(tile);
      }
    }
  }

  // In place of run(), for a caller that needs each tile stored before the next begins.
  __device__ __forceinline__ void complete_narrow(const Tile& tile) {
    if (!has_rows(tile)) return pass(tile);
    multiply<kNarrowTileN>(tile);
    run_remaining_pieces();
  }

  __device__ __forceinline__ const StagePipeline& stages() const { return stage_; }

 private:
  static constexpr int kPiecesPerHalf = TileEpilogue::kPiecesPerHalf;
  static constexpr int kPieces = 2 * kPiecesPerHalf;
  // 16 values along K are 32 bytes of each row, or else 16 rows. Descriptors count in 16 bytes.
  static constexpr int kAdvanceAlongRows = 32 / 16;
  static constexpr int kAdvanceAcrossRows = 16 * 128 / 16;

  __device__ __forceinline__ bool has_rows(const Tile& tile) const {
    return tile.height > warp_ / 4 * kBoxSide;
  }

  __device__ __forceinline__ int adapter_steps() const { return kWgrad ? 0 : params_.adapter_steps; }
  __device__ __forceinline__ void pass(const Tile& tile) { stage_.pass(tile.steps + adapter_steps()); }

  // One group of wgmmas stays in flight. A stage is released when the group that read it has retired.
  template <int kColumns>
  __device__ __forceinline__ void multiply(const Tile& tile) {
    const Strip strip = strip_of(tile, warp_);
    const int steps = tile.steps;
    Accumulators<kColumns> accumulators;
    int in_flight = issue_step(accumulators, false);
    const TileBias<T> bias(params_, columns_, strip, TileEpilogue::kTakesBias);
#pragma unroll 1
    for (int step = 1, credit = kPieces - warp_ / 4 * (steps / 2);; ++step, credit += kPieces) {
      run_pieces(credit, steps);
      if (step == steps) break;
      const int issued = issue_step(accumulators, true);
      cute::warpgroup_wait<1>();
      stage_.release(in_flight);
      in_flight = issued;
    }
    if (has_bias()) bias.stage(staging_.address());
    const float factor =
        params_.b_scales && tile.end > tile.begin ? LaneColumns(params_).load_factor(strip) : 1.0F;
    epilogue_.prepare(strip);
    cute::warpgroup_wait<0>();
    ptx::pin(accumulators.values);
    stage_.release(in_flight);
    if (params_.b_scales) apply_factors(accumulators, factor);
#pragma unroll 1
    for (int step = 0; step < adapter_steps(); ++step) add_adapter_step(accumulators, step);
    finish(strip, accumulators);
  }

  // It is only as deep as what is left of the rank.
  template <int kColumns>
  __device__ __forceinline__ void add_adapter_step(Accumulators<kColumns>& accumulators, int step) {
    uint64_t a = ptx::matrix_descriptor(stage_.box(warp_ / 4), kBoxBytes);
    uint64_t b = ptx::matrix_descriptor(stage_.box(kBoxesOfA), kBoxBytes);
    int depth = min(params_.adapter_rank - step * kTileK, kTileK);
    stage_.wait_until_full();
#pragma unroll 1
    do {
      ptx::pin(accumulators.values);
      cute::warpgroup_arrive();
      ptx::wgmma<T, true, false>(accumulators.values, a, b, true);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      ptx::pin(accumulators.values);
      a += kAdvanceAlongRows;
      b += kAdvanceAcrossRows;
    } while ((depth -= 16) > 0);
    stage_.release(stage_.index());
    stage_.advance();
  }

  // Returns the stage that the step reads.
  template <int kColumns>
  __device__ __forceinline__ int issue_step(Accumulators<kColumns>& accumulators, bool accumulate) {
    constexpr int kAdvanceA = kWgrad ? kAdvanceAcrossRows : kAdvanceAlongRows;
    constexpr int kAdvanceB = kBKMajor ? kAdvanceAlongRows : kAdvanceAcrossRows;
    const uint64_t a = ptx::matrix_descriptor(stage_.box(warp_ / 4), kBoxBytes);
    const uint64_t b = ptx::matrix_descriptor(stage_.box(kBoxesOfA), kBoxBytes);
    stage_.wait_until_full();
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kTileK / 16; ++k) {
      ptx::wgmma<T, !kWgrad, kBKMajor>(accumulators.values, a + k * kAdvanceA, b + k * kAdvanceB,
                                       accumulate || k > 0);
    }
    cute::warpgroup_commit_batch();
    const int stage = stage_.index();
    stage_.advance();
    return stage;
  }

  __device__ __forceinline__ bool has_bias() const { return TileEpilogue::kTakesBias && params_.bias; }

  template <int kColumns>
  __device__ __forceinline__ void finish(const Strip& strip, Accumulators<kColumns>& accumulators) {
    if (has_bias()) add_staged_bias(accumulators, staging_.address());
    const bool done =
        epilogue_.finish_at_once(strip, accumulators) || (strip.rows <= 0 && !epilogue_.transposed());
    staging_.put(accumulators, epilogue_.transposed());
    strip_ = strip;
    next_piece_ = 0;
    pieces_ = done ? 0 : kColumns / kHalfColumns * kPiecesPerHalf;
  }

  // Pieces are spread evenly over a tile's steps: all SMs at once would ask more of DRAM than it can give.
  // The second warpgroup starts half a piece late, so that one feeds the tensor cores while the other is
  // busy.
  __device__ __forceinline__ void run_pieces(int& credit, int price) {
#pragma unroll 1
    for (; credit > 0 && next_piece_ < pieces_; ++next_piece_, credit -= price) {
      if (next_piece_ == kPiecesPerHalf) staging_.stage_held(epilogue_.transposed());
      epilogue_.run_piece(strip_, next_piece_ >= kPiecesPerHalf ? 1 : 0, next_piece_ & (kPiecesPerHalf - 1),
                          staging_);
    }
  }

  __device__ __forceinline__ void run_remaining_pieces() {
    int credit = kPieces;
    run_pieces(credit, 1);
  }

  const Params& params_;
  const int warp_;
  const LaneColumns columns_;
  StagePipeline stage_;
  StagingBuffer<T> staging_;
  TileEpilogue epilogue_;
  Strip strip_{};  // of the staged tile
  int next_piece_ = 0;
  int pieces_ = 0;
};

}  // namespace turnout::gemm::sm90
