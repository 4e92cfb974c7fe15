// The two warpgroups that dequantize and multiply. Each has 128 columns of a tile, as two *fragments* of 64
// for wgmma, and all of its rows. A warp has 32 consecutive columns, and a lane two in each fragment.
//
// `Pass` (fprop.cuh or dgrad.cuh) knows how the codes lie:
//   add_up(sum)                            runs a tile's main loop, which alone is compiled for each format;
//   column_of(launch, i)                   the lane's column i, among its warp's;
//   stage(launch, accumulators, address)   rounds them, and stores them as rows.
#pragma once

#include "gemm/sm90/large_packed/main_loop.cuh"

namespace turnout::gemm::sm90::large_packed {

template <typename T, typename Pass>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Launch& launch, int warp)
      : launch_(launch), params_(launch.product), warp_(warp), tiles_(launch.product) {}

  __device__ __forceinline__ void run() {
    for (Tile tile; (tile = tiles_.wait()).steps != Tile::kNoMore;) {
      if (warp_ >= 4 && !is_wide(params_, tile.n)) {
        pass(tile);
      } else if (tile.height > kBoxSide) {
        multiply<kTileM>(tile);
      } else {
        multiply<kBoxSide>(tile);
      }
      staged_.arrive(memory().staging_full);
      staged_.advance();
    }
  }

 private:
  // Any format that leaves nothing to be done to a column.
  using Plain = packed::Codec<quant::Family::kMxFp8, T>;

  template <int kRows>
  __device__ __forceinline__ void multiply(const Tile& tile) {
    const WarpColumns own(params_, tile, warp_);
    packed::StoredColumn<Plain> stored;  // lane l's is the warp's column l
    stored.load_bias(params_.bias, tile.group, own.index(params_, lane_index()), lane_index() < own.count);
    float accumulators[2][kRows / 2] = {};
    ptx::pin(accumulators[0]);  // or each format's loop would clear them again
    ptx::pin(accumulators[1]);
    float factors[4] = {};
    if (tile.group >= 0)
      Pass::add_up(Sum<kRows / 2>{launch_, warp_, tile, uniform(is_wide(params_, tile.n)) != 0, stages_,
                                  alternation_, accumulators, factors});
    tiles_.release();

    const float bias = stored.bias(params_.bias);
#pragma unroll
    for (int fragment = 0; fragment < 2; ++fragment) {
      const auto column = [&](int i) -> packed::Column {
        const int place = Pass::column_of(launch_, i);
        return {own.index(params_, place), factors[i], __shfl_sync(kAllLanes, bias, place)};
      };
      packed::finish_columns<Plain>(accumulators[fragment], {column(2 * fragment), column(2 * fragment + 1)},
                                    launch_.adapter, {tile.group, tile.m, tile.height});
    }
    staged_.wait_for_last_phase(memory().staging_empty);
    Pass::stage(launch_, accumulators, staging_address(warp_ / 4, 0) + warp_ % 4 * kWarpSize * 2);
  }

  // For a warpgroup with no columns in a tile.
  __device__ __forceinline__ void pass(const Tile& tile) {
#pragma unroll 1
    for (int steps = parts_of(launch_, tile) * launch_.steps; steps > 0; --steps, stages_.advance()) {
      stages_.wait_until_full();
      ptx::mbarrier_arrive_if(lane_index() == 0, stages_.empty_barrier());
    }
    tiles_.release();
    staged_.wait_for_last_phase(memory().staging_empty);
  }

  const Launch& launch_;
  const Params& params_;
  const int warp_;
  TileQueue tiles_;
  Stages stages_{launch_.step_terms};
  Alternation alternation_{warp_ / 4};
  PipelineState staged_{1};
};

}  // namespace turnout::gemm::sm90::large_packed
